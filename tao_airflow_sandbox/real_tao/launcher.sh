#!/bin/sh
# Every command of the TAO image is a link to this. /opt/tao leads to the environment in the host's cache.
if [ ! -e /opt/tao/.complete ]; then
  echo "Error: TAO is not installed on the sandbox's host, so ${0##*/} cannot run." \
    "Install it with \`tao-airflow sandbox install-tao\`, then run the job again." >&2
  exit 1
fi
export LD_LIBRARY_PATH=/opt/tao/lib PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}/opt/without-gpu"
case "${0##*/}" in
python*) exec /opt/tao/bin/python "$@" ;;
# The script's own first line names Python by its path on the host.
*) exec /opt/tao/bin/python "/opt/tao/bin/${0##*/}" "$@" ;;
esac
