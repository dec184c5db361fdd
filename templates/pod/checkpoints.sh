# What the wrapper's parts know about checkpoint files.

# Empty, or a zip file without the record that ends one.
tao_is_torn() {
  [ -s "$1" ] || return 0
  [ "$(head -c 2 "$1")" = PK ] && ! tail -c 1024 "$1" | od -An -v -tx1 | tr -d '\n' | grep -q ' 50 4b 05 06'
}
