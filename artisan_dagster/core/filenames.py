"""Fits generated names into the filesystem's limit on the length of a filename."""

from artisan_dagster.core import identity

MAX_FILENAME_BYTES = 255
_SHORTENED_BYTES = 200
"""Less than the limit, so that a tool can still append a suffix such as `.bak`."""
_SUFFIX_BYTES = 60
_HASH_LENGTH = 16


def shorten_filename(filename: str) -> str:
    """Return `filename`, with its middle replaced by a hash if it exceeds MAX_FILENAME_BYTES.

    The hash covers the entire filename, so distinct filenames stay distinct. The last bytes are
    kept because they contain the extension.
    """
    encoded = filename.encode(errors="surrogatepass")
    if len(encoded) <= MAX_FILENAME_BYTES:
        return filename
    infix = f"_{identity.content_hash(encoded)[:_HASH_LENGTH]}_"
    prefix = encoded[: _SHORTENED_BYTES - _SUFFIX_BYTES - len(infix)].decode(errors="ignore")
    return prefix + infix + encoded[-_SUFFIX_BYTES:].decode(errors="ignore")


def shorten_stem(stem: str, extension: str) -> str:
    """Return `stem`, shortened if `stem + extension` exceeds MAX_FILENAME_BYTES."""
    return shorten_filename(stem + extension).removesuffix(extension)
