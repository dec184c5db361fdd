# Groups a list of files into checkpoints, and prints for each: OWN|SERIES|COUNTS|TIME|STAMP|SERIES|FLAW|PATH.
# A series is the checkpoints whose names differ only in their counts of steps or epochs, or those of one hooked training.

BEGIN {
  FS = "|"
  MARKER = "^(trainer_state[.]json|[.]metadata|meta[.]pt|metadata[.]json|commit_success[.]txt|_CHECKPOINT_METADATA|random_states_0[.]pkl)$"
  PIECE = "^(random_states|rng_state|custom_checkpoint|__)_?[0-9]+[.](pkl|pth|metadata)$|_(optim|model)_states[.]pt$"
  TEMPORARY = "[._-](tmp|temp|part|partial|incomplete|torn|unfinished)$|[.](tmp|temp)[.]|checkpoint-tmp|^te?mp[._-]|^[.]tmp"
  COUNT = "(epoch|ep|step|steps|iter|iteration|batch|checkpoint|ckpt)[-_=]?[0-9]+"
  NO_COUNT = "(fold|rank|seed|run|shard|part|split|stage|layer|gpu|of|[^a-z]v|version)[-_=]?$"
  world = ENVIRON["NNODES"] * ENVIRON["NPROC_PER_NODE"]
  # An elastic job's ranks vary, and with results in a bucket a pod has only its own ranks' files.
  counts_pieces = ENVIRON["NNODES"] !~ /:/ && (ENVIRON["TAO_RUN_UPLOAD_TO"] == "" || ENVIRON["NNODES"] + 0 <= 1)
  while ((getline line <(saves "/found")) > 0) earlier_jobs[line]
  while (source == "index" && (getline line <(saves "/index")) > 0) read_index(line)
}

function read_index(line, words, path) {
  split(line, words, " ")
  path = line
  if (!sub(/^[^ ]+ [0-9]+ [a-z]+ /, "", path)) return
  if (!(words[1] in place)) place[words[1]] = ++trainings
  # Another training may have written over it.
  delete indexed[path]
  if (key != "" && words[1] != key) return
  indexed[path] = words[1]
  counts[path] = sprintf("%09d%018.0f%09d", place[words[1]], words[2], ++entries)
}

function checkpoint_of(path, parts, count, at, start) {
  if (source == "pattern" && path ~ /^tao-(logs|checkpoints)(\/|$)|^metrics-[^\/]*[.]jsonl$|-unfinished$/) return ""
  if (path ~ /(^|\/)latest_checkpointed_iteration[.]txt$/ || (path ~ /(^|\/)latest$/ && $2 != "" && $2 < 100)) return ""
  # What lies beside the checkpoints, where the pattern names no suffix.
  if (source == "pattern" && ENVIRON["TAO_RUN_CHECKPOINTS"] ~ /[*].$/ && path ~ /[.](py|sh|log|md|ya?ml)$|tfevents/) return ""
  count = split(path, parts, "/")
  for (at = 1; at <= count; at++) {
    start = start (at > 1 ? "/" : "") parts[at]
    if (source == "index" ? start in indexed : start ~ ENVIRON["TAO_RUN_CHECKPOINTS"]) return start
  }
  return ""
}

{
  path = substr($0, length($1 $2) + 3)
  sub(/^([.]\/)+/, "", path)
  if (path in listed || (one = checkpoint_of(path)) == "") next
  listed[path]
  all[one]
  if ($2 == "") next
  time = $1
  sub(/ [-+][0-9]+$/, "", time)
  gsub(/[^0-9]/, "", time)
  time = "t" substr(time "000000000", 1, 23)
  # A folder is as old as its largest file, whatever was added to it or taken from it.
  if (!(one in largest) || $2 + 0 > largest[one] || ($2 + 0 == largest[one] && time < written[one])) {
    largest[one] = $2 + 0
    written[one] = time
  }
  if (path != one) note_file(one, substr(path, length(one) + 2), time)
}

function note_file(one, inside, time, name, kind) {
  is_folder[one]
  name = inside
  sub(/.*\//, "", name)
  has[one, inside]
  if (name ~ MARKER && inside !~ /[0-9].*\//) markers[one] = markers[one] "|" inside
  if (inside ~ /checkpoint-tmp/) is_unfinished[one]
  if (name ~ /[.]distcp$/ && time > last_shard[one]) last_shard[one] = time
  if (name ~ /^(__[0-9]+)?[.]metadata$/ && time > sealed[one]) sealed[one] = time
  if (name ~ PIECE || name ~ /-[0-9]+-of-[0-9]+[.](safetensors|bin)$/) {
    kind = name
    if (!sub(/-[0-9]+-of-/, "-N-of-", kind)) gsub(/[0-9]+/, "N", kind)
    if (!pieces[one, kind]++) kinds[one] = kinds[one] "|" kind
  }
}

# Sets counts[one], and returns its name without them. Numbers with a label go first; a score has a decimal point.
function series_of(one, rest, series, suffix, number) {
  rest = tolower(one)
  if (match(rest, /[.][a-z][a-z0-9]*$/)) {
    suffix = substr(rest, RSTART)
    rest = substr(rest, 1, RSTART - 1)
  }
  gsub(/version_[0-9]+/, "version", rest)
  gsub(/[0-9]+[.][0-9]+(e-?[0-9]+)?/, "", rest)
  while (match(rest, COUNT)) {
    series = series substr(rest, 1, RSTART + RLENGTH - 1)
    rest = substr(rest, RSTART + RLENGTH)
    series = without_count(one, series)
  }
  if (counts[one] == "" && match(rest, /[0-9]+[^0-9]*$/) && substr(rest, 1, RSTART - 1) !~ NO_COUNT) {
    number = substr(rest, RSTART)
    sub(/^[0-9]+/, "", number)
    series = without_count(one, substr(rest, 1, length(rest) - length(number)))
    rest = number
  }
  series = series rest suffix
  gsub(/[|]/, "/", series)
  return series
}

function without_count(one, text) {
  match(text, /[0-9]+$/)
  counts[one] = counts[one] sprintf("%018.0f", substr(text, RSTART))
  return substr(text, 1, RSTART - 1) "#"
}

function flaw_of(one, name, wanted, count, at, expected) {
  name = one
  sub(/.*\//, "", name)
  if (name ~ TEMPORARY || one ~ /checkpoint-tmp/ || one in is_unfinished) return "its save was not finished"
  if (!(one in largest)) return "it is empty"
  if (!(one in is_folder)) return ""
  wanted = usual_markers[series[one]]
  if (name ~ /^checkpoint-[0-9]+$/ && (source == "index" || (one, "training_args.bin") in has)) wanted = wanted "|trainer_state.json"
  if ((one, "optimizer.bin") in has && !((one, "trainer_state.json") in has)) wanted = wanted "|random_states_0.pkl"
  if (last_shard[one] != "" && sealed[one] == "") return "it lacks .metadata"
  if (last_shard[one] != "" && name ~ /[.]ckpt$/ && markers[one] !~ /metadata[.]json/) wanted = wanted "|meta.pt"
  count = split(wanted, list, "|")
  for (at = 2; at <= count; at++) if (!((one, list[at]) in has)) return "it lacks " list[at]
  if (counts[one] == "" && substr(last_shard[one], 1, 18) > substr(sealed[one], 1, 18)) return "it was being written over"
  count = split(kinds[one] usual_kinds[series[one]], list, "|")
  for (at = 2; at <= count; at++) {
    expected = counts_pieces && pieces[one, list[at]] != world ? most[series[one], list[at]] : 0
    if (match(list[at], /-N-of-[0-9]+/)) expected = pieces[one, list[at]] ? substr(list[at], RSTART + 6, RLENGTH - 6) + 0 : 0
    if (pieces[one, list[at]] + 0 < expected) return "it has " (pieces[one, list[at]] + 0) " of " expected " files " list[at]
  }
  return ""
}

# What one checkpoint of a series has, the others need too.
function learn_from(one, group, count, at) {
  count = split(markers[one], list, "|")
  for (at = 2; at <= count; at++) {
    if (!((group, list[at]) in is_usual)) usual_markers[group] = usual_markers[group] "|" list[at]
    is_usual[group, list[at]]
  }
  count = split(kinds[one], list, "|")
  for (at = 2; at <= count; at++) {
    if (list[at] ~ /^custom/ && !most[group, list[at]]) usual_kinds[group] = usual_kinds[group] "|" list[at]
    if (pieces[one, list[at]] > most[group, list[at]]) most[group, list[at]] = pieces[one, list[at]]
  }
}

END {
  for (one in all) {
    stamp[one] = one in largest ? substr(written[one], 2, 14) "-" sprintf("%.0f", largest[one]) : ""
    is_own[one] = !((stamp[one] "|" one) in earlier_jobs)
    series[one] = is_own[one] (source == "index" ? indexed[one] : series_of(one))
    learn_from(one, series[one])
  }
  for (one in all) {
    # Without a time, an empty folder does not make the others of its series older.
    time = source == "index" || !(one in largest) ? "u" : written[one]
    print is_own[one] "|" series[one] "|" (counts[one] "c") "|" time "|" stamp[one] "|" (counts[one] == "" ? "" : series[one]) "|" flaw_of(one) "|" one
  }
}
