# Hugging Face and NGC, for sources.sh. `find_on_hub` leaves the input's files in $listing and their home in $files_url.
# shellcheck disable=SC2086 # $brief and the like are lists of options.

reply=$scratch/reply trace=$scratch/trace
max_rate_limit_seconds=1800 batch_size=500

# hub FOLDER_URL VERB ARGUMENT...: works on the files that stdin names. Unlike copyurl's --header, the headers of the
# http backend do not follow a redirect to another host.
hub() (
  [ -z "$token" ] || export RCLONE_HTTP_HEADERS="Authorization,Bearer $token"
  url=$1 verb=$2 && shift 2
  rclone "$verb" --http-url "$url/" --http-no-head --no-traverse --files-from-raw - :http: "$@"
)

header() { tr -d '\r' <"$trace" | grep -i "^$1:" | tail -n 1 | sed 's/^[^:]*: *//'; }
statuses() { sed -n 's/^\(.* DEBUG : \)\{0,1\}HTTP\/[0-9.]* \([0-9][0-9][0-9]\).*/\2/p' "$trace"; }
is_direct() { [ "$(statuses | grep -c .)" = 1 ]; }

rate_limit_seconds() {
  seconds=$(header Retry-After | grep -x '[0-9]\{1,5\}' || header RateLimit | sed -n 's/.*; *t *= *\([0-9]\{1,5\}\).*/\1/p')
  echo "${seconds:-30}" | sed 's/^0*//; s/^$/1/'
}

# request FOLDER_URL NAME OPTION...: one GET into $reply, repeated through a rate limit and a brief outage.
request() {
  from=$1 wanted=$2 waited=0 tries=0 && shift 2
  until printf '%s\n' "$wanted" | hub "$from" cat --retries 1 --low-level-retries 1 --dump headers "$@" >"$reply" 2>"$trace"; do
    grep -a '^[0-9/]* [0-9:]* \(ERROR\|NOTICE\|CRITICAL\)' "$trace" >"$errors"
    code=$(statuses | tail -n 1)
    case $code in
    429)
      pause=$(rate_limit_seconds) && waited=$((waited + pause))
      [ "$waited" -le "$max_rate_limit_seconds" ] || return 1
      printf 'tao: waiting %s s for the rate limit of %s\n' "$pause" "$address"
      ;;
    4??) return 1 ;;
    *) tries=$((tries + 1)) pause=1 && [ "$tries" -lt 3 ] || return 1 ;;
    esac
    sleep "$pause"
  done
  # Without the headers, a list's next page would go unnoticed.
  code=$(statuses | tail -n 1)
  [ -n "$code" ] || { echo 'rclone did not show the headers of the reply' >"$errors" && return 1; }
}

# After a failed request: returns 1 only if the hub itself says that there is no such thing, and otherwise 2.
explain_failure() {
  why="cannot be read: $(last_error)"
  case $code:$(header X-Error-Code):$address in
  40?:GatedRepo:*) why='is gated: accept its terms on Hugging Face, and set HF_TOKEN' ;;
  412:*:ngc://*) why="has licence terms: accept them in NGC's catalog, and set NGC_KEY" ;;
  # A bare 404 may be a proxy's, or that of the host to which the hub has redirected.
  404::ngc://*) is_direct && header Content-Type | grep -q json && why='does not exist' && return 1 ;;
  404::*) ;;
  404:*) why='does not exist' && return 1 ;;
  # Without a token, Hugging Face does not tell a missing repository from a private one.
  401:*:hf://*) [ -n "$token" ] || [ -z "$(header X-Error-Message)" ] || {
    why='does not exist, or is private and needs HF_TOKEN' may_exist=1 && return 1
  } ;;
  esac
  return 2
}

unreadable_list() { why="cannot be read: $site did not answer with a whole list of files" && return 2; }

# members KEYS: each member of the JSON on stdin that has one of these keys and a string, a line each.
members() { grep -aoE "\"($1)\" *: *\"([^\"\\\\]|\\\\.)*\""; }
# Each member's text, with its escapes decoded to UTF-8.
unquote() {
  sed 's/^"[^"]*" *: *"//; s/"$//' | LC_ALL=C awk '
    function utf8(c, lead, limit) {
      if (c < limit) return sprintf("%c", lead + c)
      return utf8(int(c / 64), lead ? 128 + lead / 2 : 192, lead ? limit / 2 : 32) sprintf("%c", 128 + c % 64)
    }
    function hex(digits) {
      return digits == "" ? 0 : 16 * hex(substr(digits, 1, length(digits) - 1)) + index("123456789abcdef", substr(digits, length(digits)))
    }
    {
      for (text = ""; (at = index($0, "\\")); $0 = substr($0, at + used)) {
        text = text substr($0, 1, at - 1); used = 2; part = substr($0, at + 1, 1)
        if (part == "u") {
          c = hex(tolower(substr($0, at + 2, 4))); used = 6
          if (c >= 55296 && c < 56320) { c = (c - 55232) * 1024 + hex(tolower(substr($0, at + 8, 4))) - 56320; used = 12 }
          part = utf8(c, 0, 128)
        }
        text = text part
      }
      print text $0
    }'
}
number() { grep -aoE "\"$1\" *: *[0-9]+" "$reply" | tail -n 1 | grep -oE '[0-9]+$'; }
is_enclosed() { tr -d ' \r\n\t' <"$reply" | grep -aq "^$1.*$2\$"; }

# Keeps of $listing.all the files below $name.
select_files() {
  while IFS='' read -r file; do
    case /$file/ in
    */../*) why="cannot be read: its list of files has $file" && return 2 ;;
    "/$name"?*) printf '%s\n' "$file" ;;
    esac
  done <"$listing.all" >"$listing"
  [ -s "$listing" ]
}

find_file() {
  printf '%s\n' "$name" >"$listing"
  request "$files_url" "$name" --head 1 || { explain_failure; return; }
  tag=$({ header X-Linked-Etag | grep . || header ETag; } | sed 's|^W/||' | tr -cd '0-9A-Za-z-')
  length=$({ header X-Linked-Size | grep . || header Content-Range | sed 's|.*/||' | grep . || header Content-Length; } | tr -cd 0-9)
}

find_commit() {
  request "$repository/revision" "${base##*/}?expand=sha" --http-no-escape || { explain_failure; return; }
  commit=$(members sha <"$reply" | unquote | grep -x '[0-9a-f]\{40\}' | head -n 1)
  [ -n "$commit" ] || unreadable_list
}

# SIZE;OID of each file on a page of Hugging Face's list, whose entries start with their type.
file_facts() {
  grep -aoE '"(type|oid|path)" *: *"([^"\\]|\\.)*"|"size" *: *[0-9]+' "$reply" | awk -F '"' '
    function flush() { if (type == "file") print size ";" oid }
    NR == 1 && $2 != "type" { exit }
    $2 == "type" { flush(); type = $4; size = oid = "" }
    $2 == "oid" && oid == "" { oid = $4 }
    $2 == "size" && size == "" { size = $3; gsub(/[^0-9]/, "", size) }
    END { flush() }'
}

# The list and the files come from one commit, however the branch moves meanwhile.
find_on_hugging_face() {
  tag='' token=$HF_TOKEN site=${HF_ENDPOINT:-https://huggingface.co} && site=${site%/}
  files_url=$site/$base repository=$site/${other%/tree/*}
  if [ "$shape" != folder ]; then
    if find_file; then :; else
      set -- $? "$why"
      # A mirror's bare 404 counts once the mirror has shown that it knows the repository.
      [ "$1:$code" = 2:404 ] && is_direct && find_commit && why='does not exist' && return 1
      why=$2 && return "$1"
    fi
    # A mirror may name the commit in neither way.
    { commit=$(header X-Repo-Commit | grep -x '[0-9a-f]\{40\}') || find_commit; } && files_url=${files_url%/*}/$commit
    return 0
  fi
  find_commit || return
  files_url=${files_url%/*}/$commit tree=$commit/${other##*/} query='recursive=true&expand=false'
  : >"$listing.all" && : >"$listing.facts"
  while [ -n "$query" ]; do
    if ! request "$repository/tree" "${tree%/}?$query" --http-no-escape; then
      explain_failure
      case $?:$query in 1:*cursor=*) unreadable_list ;; 1:*) false ;; *) return 2 ;; esac
      return
    fi
    is_enclosed '\[' '\]' || { unreadable_list; return; }
    members 'type|path' <"$reply" | sed -n 'N; /\(^\|\n\)"type" *: *"file"/p' | grep -a '^"path"' | unquote >>"$listing.all"
    file_facts >>"$listing.facts"
    # Only the query is taken, so the token goes to no other address. A mirror may name the hub itself.
    query=$(header Link | sed -n 's/.*<[^>?]*?\([^>]*\)> *; *rel="\{0,1\}next.*/\1/p')
  done
  select_files
}

find_on_ngc() {
  token=$NGC_KEY site=${NGC_ENDPOINT:-https://api.ngc.nvidia.com} && site=${site%/}
  if [ -n "$token" ]; then version_url=$site/$other; else version_url=$site/$base; fi
  files_url=$version_url/files page=0 pages=1
  case $shape in file | archive) find_file; return ;; esac
  : >"$listing.all"
  while [ "$page" -lt "${pages:-1}" ]; do
    if ! request "$version_url" "files?page-size=1000&page-number=$page" --http-no-escape; then
      if [ "$page" = 0 ]; then explain_failure; else unreadable_list; fi
      return
    fi
    { is_enclosed '{' '}' && grep -aq '"modelFiles"\|"paginationInfo"' "$reply"; } || { unreadable_list; return; }
    tr -d '\n' <"$reply" | grep -aoE '"modelFiles" *: *\[("([^"\\]|\\.)*"|[^]"])*\]' | members path | unquote >>"$listing.all"
    pages=$(number totalPages) total=$(number totalResults) page=$((page + 1))
  done
  [ "$(sort -u "$listing.all" | grep -c .)" -ge "${total:-0}" ] || { unreadable_list; return; }
  select_files
}

# Returns 0 if the input is there, 1 if it is not, and 2 if that cannot be told.
find_on_hub() { case $address in hf://*) find_on_hugging_face ;; *) find_on_ngc ;; esac }

# Where a hub names no checksum, a file's stamp is its commit. On NGC it is its version, which cannot be changed.
# shellcheck disable=SC2016
fingerprint_hub_files() {
  case $address in hf://*) stamp=$commit ;; *) stamp=$base tag='' && : >"$listing.facts" ;; esac
  [ "$shape" = folder ] || [ "$shape" = version ] || { echo "$length;$tag" >"$listing.facts" && cp "$listing" "$listing.all"; }
  [ "$(grep -c '' "$listing.facts")" = "$(grep -ac '' "$listing.all")" ] || : >"$listing.facts"
  export hub_folder="$name" hub_facts="$listing.facts"
  [ -n "$stamp$tag" ] || stamp=unknown-$TAO_RUN_POD # A mirror may name neither, and is then fetched from each time.
  take_fingerprint '
    { fact[1] = fact[2] = ""; if ((getline line <ENVIRON["hub_facts"]) > 0) split(line, fact, ";") }
    index("/" $0, "/" ENVIRON["hub_folder"]) != 1 { next }
    { files++; size += fact[1]; name = substr($0, length(ENVIRON["hub_folder"]) + 1); path = $0; gsub(/;/, "%3B", path) }
    { print fact[1] ";" (fact[2] != "" ? fact[2] : stamp "/" path) ";" name }' "$listing.all" -v stamp="$stamp" ||
    return 2
  [ "$size" != 0 ] || size=-
  [ -n "$commit$tag" ] || is_fixed || newest=unknown
}

missing_files() { while IFS='' read -r file; do [ -f "$1/$file" ] || printf '%s\n' "$file"; done; }

# In batches, so that a rate limit is met by few requests. What has arrived is kept while the limit is waited out.
download_from_hub() {
  first=1
  while sed -n "$first,$((first + batch_size - 1))p" "$listing" >"$listing.batch" && [ -s "$listing.batch" ]; do
    left='' idle_rounds=0
    until hub "$files_url" copy $bulk --retries 1 "$1/tree" <"$listing.batch"
      missing_files "$1/tree" <"$listing.batch" >"$listing.left" && mv "$listing.left" "$listing.batch"
      [ ! -s "$listing.batch" ]; do
      if [ "$(grep -c '' "$listing.batch")" = "$left" ]; then idle_rounds=$((idle_rounds + 1)); else idle_rounds=0; fi
      left=$(grep -c '' "$listing.batch")
      [ "$idle_rounds" -lt 2 ] || return
      request "$files_url" "$(head -n 1 "$listing.batch")" --head 1 || { why="cannot be read: $(last_error)" && return 1; }
    done
    first=$((first + batch_size))
  done
  if [ "$shape" = version ] && [ "$(grep -c '' "$listing")" = 1 ]; then
    mv "$1/tree/$(cat "$listing")" "$1/data"
  else
    mv "$1/tree/${name%/}" "$1/data"
  fi
}
