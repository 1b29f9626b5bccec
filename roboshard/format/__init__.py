"""The bytes of a store: the manifest, the tables, tar members and codecs. docs/reference/format.md has them."""
