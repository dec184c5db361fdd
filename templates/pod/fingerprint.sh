# A fingerprint is the hash of a sorted list of entries, SIZE;STAMP;NAME. A stamp changes when the file's bytes do.

export LC_ALL=C

# take_fingerprint AWK_RULES FILE OPTION...: the rules print each entry, and keep `files`, `size` and `newest`.
# Leaves the list in $entries, and sets $fingerprint, $files, $size and $newest.
take_fingerprint() {
  rules=$1 unsorted=$2 && shift 2
  rm -f "$entries.totals"
  awk -F ';' -v totals="$entries.totals" "$@" "$rules"'
    END { printf "%d %.0f %s\n", files, size, newest == "" ? "-" : newest >totals }' "$unsorted" | sort >"$entries" &&
    read -r files size newest <"$entries.totals" && fingerprint=$(sha256sum <"$entries") &&
    fingerprint=${fingerprint%"${fingerprint#????????????????????????????????}"}
}

# lines only|also FIRST SECOND: those of a sorted file that only it has, or that a second one has also.
lines() {
  second=$3 awk -v also="${1#only}" '
    function advance() { more = (getline other <ENVIRON["second"]) > 0 }
    BEGIN { advance() }
    { while (more && other "" < $0 "") advance(); if ((more && other "" == $0 "") == (also != "")) print }' "$2"
}

# report_data NUMBER COPY: the line that transfers/fingerprints.py reads.
report_data() { echo "tao: Data: $1 ${fingerprint:--} ${files:--} ${size:--} ${newest:--} ${2:--}"; }
