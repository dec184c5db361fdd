# Lets stacks.sh ask the job's Python processes where they are. The hook has a folder of its own, to hide no module.

tao_hook_stacks() {
  mkdir -p "$tao_work/hook" && cat "$tao_config/stack_hook.py" >"$tao_work/hook/sitecustomize.py" &&
    true >"$tao_work/hook/stacks" && export PYTHONPATH="$tao_work/hook${PYTHONPATH:+:$PYTHONPATH}"
} 2>/dev/null
