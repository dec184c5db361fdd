# Masks credentials where they are printed, so that neither the kubelet's log nor any copy of it holds them.
# TAO_RUN_MASK names the variables. Without Python, the shell does it a line at a time, which is slower.

if python3 -ISc '' 2>/dev/null; then
  tao_mask() { python3 -IS "$tao_config/mask.py"; }
else
  # Prints the spellings that mask.py knows, less those that only Python writes.
  tao_spell_in_awk() {
    LC_ALL=C awk '
      function say(text, least) { if (length(text) >= least && !said[text]++) print text }
      function swap(text, old, new,  at, done) {
        for (; (at = index(text, old)); text = substr(text, at + 1)) done = done substr(text, 1, at - 1) new
        return done text
      }
      function url(text, safe, form,  at, sign, done) {
        for (at = 1; (sign = substr(text, at, 1)) != ""; at++)
          done = done (index(alphabet "_.-~" safe, sign) ? sign : sprintf(form, code[sign]))
        say(done, 4)
        gsub(/%20/, "+", done)
        say(done, 4)
      }
      function base64(text,  at, size, bits, i, done) {
        for (at = 1; (size = length(substr(text, at, 3))); at += 3) {
          for (bits = i = 0; i < 3; i++) bits = bits * 256 + code[substr(text, at + i, 1)]
          for (i = 0; i < 4; i++) {
            done = done (i > size ? "=" : substr(alphabet "+/", int(bits / 262144) + 1, 1))
            bits = bits % 262144 * 64
          }
        }
        return done
      }
      function in_lines(text,  at) {
        say(text, 8)
        for (at = 1; at < length(text); at += 76) say(substr(text, at, 76), 8)
      }
      function encoded(text,  at) {
        in_lines(base64(text))
        in_lines(base64(text "\n"))
        for (at = 1; at <= 3; at++) say(base64(substr(text, at, int((length(text) - at + 1) / 3) * 3)), 8)
      }
      function escaped(text,  each, i) {
        say(each = text, 4)
        gsub(/[ \t]+/, " ", each)
        say(each, 4)
        say(swap(text, q, q "\\" q q), 4)
        say(swap(text, q, q "\"" q "\"" q), 4)
        say(swap(text, q, q q), 4)
        say(each = swap(swap(swap(text, "\\", "\\\\"), "\"", "\\\""), "\t", "\\t"), 4)
        say(swap(each, "/", "\\/"), 4)
        say(swap(swap(each, "\\", "\\\\"), "\"", "\\\""), 4)
        say(each = swap(swap(swap(text, "&", "&amp;"), "<", "&lt;"), ">", "&gt;"), 4)
        say(swap(swap(each, "\"", "&quot;"), q, "&#x27;"), 4)
        for (i = 1; i <= 3; i++) { url(text, safes[i], "%%%02X"); url(text, safes[i], "%%%02x") }
      }
      BEGIN {
        alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"
        for (n = 1; n < 256; n++) code[sprintf("%c", n)] = n
        q = sprintf("%c", 39)
        split(",/,!*()" q, safes, ",")
        for (n = split(ENVIRON["TAO_RUN_MASK"], names); n; n--) {
          encoded(ENVIRON[names[n]])
          for (m = split(ENVIRON[names[n]], lines, /[\r\n]/); m; m--) {
            gsub(/^[ \t]+|[ \t]+$/, "", lines[m])
            if (length(lines[m]) >= 4) { escaped(lines[m]); encoded(lines[m]) }
          }
        }
      }'
  }

  # An image may lack awk too. Then only the lines themselves are known.
  tao_spell() (
    tao_spell_in_awk 2>/dev/null </dev/null && return
    for tao_name in $TAO_RUN_MASK; do eval "printf '%s\n' \"\$$tao_name\""; done |
      while IFS=$(printf ' \t\r') read -r tao_piece; do [ ${#tao_piece} -lt 4 ] || printf '%s\n' "$tao_piece"; done
  )
  tao_spellings=$(tao_spell)

  tao_mask() (
    set -f
    IFS=$(printf '\n\r')
    # shellcheck disable=SC2086 # Each line is one.
    set -- $tao_spellings
    unset IFS
    while IFS='' read -r tao_line || [ -n "$tao_line" ]; do
      tao_turn=$#
      while [ "$tao_turn" -gt 0 ]; do
        # Longest first, since one credential may hold another.
        tao_longest=''
        for tao_piece; do
          case $tao_line in *"$tao_piece"*) [ ${#tao_piece} -le ${#tao_longest} ] || tao_longest=$tao_piece ;; esac
        done
        [ -n "$tao_longest" ] || break
        tao_done=''
        while case $tao_line in *"$tao_longest"*) ;; *) false ;; esac do
          tao_done=$tao_done${tao_line%%"$tao_longest"*}'***'
          tao_line=${tao_line#*"$tao_longest"}
        done
        tao_line=$tao_done$tao_line tao_turn=$((tao_turn - 1))
      done
      printf '%s\n' "$tao_line"
    done
  )
fi
