# Keeps a pod for someone who runs commands in it. It ends a minute after they last touched the file.

alive=/tao/work/alive
touch "$alive"
while [ $(($(date +%s) - $(stat -c %Y "$alive"))) -lt 60 ]; do sleep 1; done
