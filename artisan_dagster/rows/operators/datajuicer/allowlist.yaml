# The supported Data-Juicer operators. `python scripts/build_catalogue.py datajuicer` reads this.
#
# Each param of an operator is listed under `params`, `hide` or `fixed`. Its type and default come from
# the library. `params` adds a description, or a schema fragment that narrows the library's schema.
# `band` lists the params for the lower and upper bounds.

# Increment this when a manifest changes and the library's version does not.
revision: 1

operators:
  text_length_filter:
    description: Keep rows whose text has a length in a range.
    statistic: text_len
    unit: characters
    band: [min_len, max_len]
    params:
      min_len: {minimum: 0, description: The fewest characters to keep.}
      max_len: {minimum: 0, description: The most characters to keep. Unset means no limit.}

  words_num_filter:
    description: Keep rows whose text has a number of words in a range.
    statistic: num_words
    unit: words
    band: [min_num, max_num]
    hide: [lang, tokenization] # They download a model.
    params:
      min_num: {minimum: 0, description: The fewest words to keep.}
      max_num: {minimum: 0, description: The most words to keep. Unset means no limit.}

  alphanumeric_filter:
    description: Keep rows by the share of their characters that are letters or digits.
    statistic: alnum_ratio
    unit: ratio
    band: [min_ratio, max_ratio]
    hide: [tokenization]
    params:
      min_ratio: &min_ratio {minimum: 0, maximum: 1, x-widget: slider, description: The lowest share to keep.}
      max_ratio:
        <<: &max_ratio {minimum: 0, maximum: 1, x-widget: slider, description: The highest share to keep.}
        default: 1.0

  special_characters_filter:
    description: Keep rows by the share of their characters that are punctuation, digits, spaces or emoji.
    statistic: special_char_ratio
    unit: ratio
    band: [min_ratio, max_ratio]
    params: {min_ratio: *min_ratio, max_ratio: *max_ratio}

  character_repetition_filter:
    description: Keep rows by the share of their character n-grams that are the most repeated ones.
    statistic: char_rep_ratio
    unit: ratio
    band: [min_ratio, max_ratio]
    params:
      rep_len: The characters in an n-gram.
      min_ratio: *min_ratio
      max_ratio: *max_ratio

  document_deduplicator:
    description: Keep the first row of each text. Spaces at either end do not count.
    params:
      lowercase: Ignore case.
      ignore_non_character: Ignore spaces, digits and punctuation.

  chinese_convert_mapper:
    description: Convert between Simplified Chinese, Traditional Chinese and Japanese kanji.
    params:
      mode:
        description: "From and to: s is Simplified, t Traditional, tw Taiwan, hk Hong Kong, jp kanji; p adds idioms."
        enum: [s2t, t2s, s2tw, tw2s, s2hk, hk2s, s2twp, tw2sp, t2tw, tw2t, hk2t, t2hk, t2jp, jp2t]

  clean_copyright_mapper:
    description: Remove a copyright comment, or else the comment lines that start the text.

  clean_email_mapper:
    description: Remove or replace email addresses.
    params: &replacing
      pattern: {minLength: 1, x-advanced: true, description: A regular expression to use instead of the built-in one.}
      repl: &repl What replaces each match. It may name groups, as in \1.

  clean_html_mapper:
    description: Turn HTML into plain text.

  clean_ip_mapper:
    description: Remove or replace IPv4 and IPv6 addresses.
    params: *replacing

  clean_links_mapper:
    description: Remove or replace links.
    params: *replacing

  expand_macro_mapper:
    description: Expand the LaTeX macros that take no argument.

  fix_unicode_mapper:
    description: Repair text that was decoded wrongly, and normalise its Unicode.
    params:
      normalization: {enum: [NFC, NFKC, NFD, NFKD], default: NFC, description: The normal form.}

  pii_redaction_mapper:
    description: Mask paths, addresses, phone and card numbers, ids and secrets, by pattern. It finds no names.
    fixed: {redact_keys: [text]}
    hide:
      [text_key, messages_key, extra_patterns, path_replacement, email_replacement, secret_replacement,
       id_replacement, phone_replacement, id_card_replacement, channel_id_replacement, pem_replacement,
       jwt_replacement, url_replacement, ip_replacement, mac_replacement, bank_card_replacement]
    params:
      mask_paths: Mask file paths.
      mask_emails: Mask email addresses.
      mask_secrets: Mask keys, tokens and passwords.
      mask_ids: Mask session and request ids.
      mask_phones: Mask phone numbers.
      mask_id_cards: Mask Chinese identity card numbers.
      mask_channel_ids: Mask chat channel ids.
      mask_platform_open_ids: Mask chat platforms' user ids.
      mask_pem: Mask PEM blocks.
      mask_jwt: Mask JSON Web Tokens.
      mask_urls: Mask URLs.
      mask_ips: Mask IP addresses.
      mask_macs: Mask MAC addresses.
      mask_bank_cards: Mask bank card numbers whose check digit is right.

  punctuation_normalization_mapper:
    description: Replace Unicode punctuation with its ASCII counterpart.

  remove_bibliography_mapper:
    description: Cut a LaTeX document at its bibliography or appendix.

  remove_comments_mapper:
    description: Remove LaTeX comments, which run from a % to the end of its line.
    hide: [doc_type] # It has one value.
    params:
      inline: Remove comments that follow text.
      multiline: Remove lines that are only a comment.

  remove_header_mapper:
    description: Remove what comes before a LaTeX document's first heading.
    params:
      drop_no_head: Empty a text that has no heading.

  remove_long_words_mapper:
    description: Remove the words whose length is outside a range.
    band: [min_len, max_len]
    params:
      min_len: {minimum: 0, description: The shortest word to keep.}
      max_len: {minimum: 0, description: The longest word to keep. Unset means no limit.}

  remove_non_chinese_character_mapper:
    description: Remove the characters that are not Chinese.
    params:
      keep_alphabet: Keep Latin letters.
      keep_number: Keep digits.
      keep_punc: Keep punctuation and spaces.

  remove_repeat_sentences_mapper:
    description: Remove a sentence that came earlier in the same text.
    hide: [tokenizer] # It is evaluated as Python.
    params:
      lowercase: Ignore case.
      ignore_special_character: Compare only letters, digits and Chinese characters.
      min_repeat_sentence_length: {minimum: 0, description: Sentences with fewer characters always stay.}

  remove_specific_chars_mapper:
    description: Remove certain characters.
    params:
      chars_to_remove: {type: string, minLength: 1, description: The characters to remove.}

  remove_table_text_mapper:
    description: Remove runs of lines that look like a table.
    band: [min_col, max_col]
    params:
      min_col: The fewest columns that a table has.
      max_col: The most columns that a table has.
      remove_boundary_tables: Also remove a table that starts or ends the text. Prose there can look like one.

  remove_words_with_incorrect_substrings_mapper:
    description: Remove the words that contain certain substrings.
    hide: [lang, tokenization]
    params:
      substrings:
        description: A word that contains one of these is removed.
        items: {type: string, minLength: 1}
        default: [http, www, .com, href, //]

  replace_content_mapper:
    description: Replace each match of a regular expression.
    required: [pattern]
    params:
      pattern: {type: string, minLength: 1, description: The regular expression. A dot also matches a line end.}
      repl: {type: string, description: *repl }

  whitespace_normalization_mapper:
    description: Trim the text, and turn each unusual space into a plain one. Runs of spaces stay.
