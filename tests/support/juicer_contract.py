"""Snapshot test cases for the Data-Juicer operators. Run this file to regenerate the snapshot."""

import json
from pathlib import Path

import pyarrow as pa

from artisan_dagster.rows.operators import engines
from artisan_dagster.rows.validation.invocation import apply_operator

SNAPSHOT_PATH = Path(__file__).parents[1] / "fixtures/juicer_contract.json"
OPERATORS = {
    operator.manifest.name.removeprefix("dj_"): operator
    for operator in engines.load_operators()
    if operator.manifest.provider == "datajuicer"
}

TEXTS = [
    "The quick brown fox jumps over the lazy dog near the river.",
    "The quick brown fox jumps over the lazy dog near the river.",
    " The quick brown fox jumps over the lazy dog near the river.\n",
    "THE QUICK BROWN FOX JUMPS OVER THE LAZY DOG NEAR THE RIVER.",
    "The quick brown fox, 2, jumps over the lazy dog near the river!",
    None,
    "",
    " \t\n",
    "nine char",
    "ten chars.",
    "1.50",
    "ab!?",
    "!!! ### $$$ %%% 😀😀",
    "abababababababababababababababababab",
    "odd\u00a0spaces\u2003and\ttabs  stay\u200b",
    "Write to ann@example.org or see https://example.org/a?b=1 from 192.0.2.7.",
    "Saved in /home/ann/notes.txt with api_key=abcdef0123456789, card 4111 1111 1111 1111",
    "<p>Fish &amp; <b>chips</b></p><ul><li>salt</li></ul>",
    "The caf\u00c3\u00a9 isn\u00e2\u20ac\u2122t open \u2460",
    "汉字和漢字\uff0c“引号”。◆ abc 123",
    "/* Copyright 2020 Example */\nint main() {}",
    "\\newcommand{\\tool}{hammer}\n% a note\n\\section{Use}\nA \\tool. % aside\n\\bibliography{refs}",
    "Say it again. Say it again. SAY IT AGAIN. Then stop.",
    "Results\n\na b c\nd e f\ng h i\n\nEnd of the antidisestablishmentarianism",
    "a NUL \x00 and e\u0301",
    None,
    "a b c\nd e f\ng h i\n\nThe table came first.",
]

# Each operator runs with its defaults, unless it has required params, and then with these variants.
_VARIANTS = {
    "text_length_filter": [{"min_len": 4, "max_len": 10}],
    "words_num_filter": [{"min_num": 2, "max_num": 12}],
    "alphanumeric_filter": [{"min_ratio": 0.5, "max_ratio": 0.75}],
    "special_characters_filter": [{"min_ratio": 0.2, "max_ratio": 0.5}],
    "character_repetition_filter": [{"rep_len": 3, "min_ratio": 0.01, "max_ratio": 0.2}],
    "document_deduplicator": [{"lowercase": True}, {"ignore_non_character": True}],
    "chinese_convert_mapper": [{"mode": "t2s"}],
    "clean_email_mapper": [{"repl": "<email>"}, {"pattern": r"(\p{L}+)@\S+", "repl": r"\1"}],
    "fix_unicode_mapper": [{"normalization": "NFKC"}],
    "pii_redaction_mapper": [{"mask_emails": False, "mask_urls": True}, {"mask_bank_cards": False}],
    "remove_comments_mapper": [{"inline": False}],
    "remove_header_mapper": [{"drop_no_head": False}],
    "remove_long_words_mapper": [{"min_len": 2, "max_len": 12}],
    "remove_repeat_sentences_mapper": [{"lowercase": True}],
    "remove_specific_chars_mapper": [{"chars_to_remove": "!#"}],
    "remove_table_text_mapper": [{"remove_boundary_tables": True}],
    "remove_words_with_incorrect_substrings_mapper": [{"substrings": ["ow"]}],
    "replace_content_mapper": [{"pattern": r"\d+", "repl": "N"}, {"pattern": "main.*"}],
}
CASES = {
    f"{name} {json.dumps(params)}": (name, params)
    for name, operator in OPERATORS.items()
    for params in ([] if operator.manifest.params_schema["required"] else [{}])
    + _VARIANTS.get(name, [])
}


def apply_to_texts(name, params, texts):
    return apply_operator(OPERATORS[name], params, pa.table({"text": texts}), ["text"])


def summarize_events(name, params):
    """Run an operator on `TEXTS`, and return one line for each drop or change event."""
    from artisan_dagster.rows.table.keys import assign_identities

    rows = assign_identities(pa.table({"text": TEXTS}), ["text"]).to_pylist()
    index_by_identity = {
        (row["_dw_row_key"], row["_dw_occurrence"]): index for index, row in enumerate(rows)
    }
    applied = apply_to_texts(name, params, TEXTS)
    output_texts = dict(
        zip(applied.positions.tolist(), applied.rows["text"].to_pylist(), strict=True)
    )
    lines = []
    for event in applied.events.to_pylist():
        index = index_by_identity[event["row_key"], event["occurrence"]]
        value = event["statistic_text"] or event["statistic_value"]
        line = (
            f"{index:02} {event['kind']} {event['reason_code']} {event['statistic_name']}={value}"
        )
        if event["threshold"]:
            line += " {comparator} {value}".format(**json.loads(event["threshold"]))
        if event["related_row_key"]:
            line += f" copy of {index_by_identity[event['related_row_key'], event['related_occurrence']]:02}"
        lines.append(f"{line} {output_texts[index]!a}" if index in output_texts else line)
    return sorted(lines)


if __name__ == "__main__":
    recorded = {label: summarize_events(*case) for label, case in CASES.items()}
    SNAPSHOT_PATH.write_text(json.dumps(recorded, indent=1) + "\n")
