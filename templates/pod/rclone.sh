# rclone.sh ARGUMENT...: rclone, with the remotes s3:, gs: and az: set up from each cloud's variables.
# It also takes a job's own form of address, such as s3://bucket/folder.
# The job's RCLONE_* prevail. The node's identity is not the pod's, so it serves only a job that asks for it. With no
# identity, access is anonymous.
# rclone.sh last-error FILE: the line of rclone's log that says why it failed. Azure's errors end in an XML document.

if [ "$1" = last-error ]; then
  { grep -a '^RESPONSE [45]' "$2" || grep -a . "$2"; } | tail -n 1 |
    sed 's/^[0-9/]* [0-9:]* [A-Z]* *: //; s/RequestID: [^ ]* HostID: [^ ]* //'
  exit
fi

set_up_s3() {
  : "${RCLONE_S3_ENDPOINT:=${AWS_ENDPOINT_URL_S3:-$AWS_ENDPOINT_URL}}"
  : "${RCLONE_S3_REGION:=${AWS_REGION:-$AWS_DEFAULT_REGION}}"
  case $RCLONE_S3_ENDPOINT in
  '' | *.amazonaws.com | *.amazonaws.com/) : "${RCLONE_S3_PROVIDER:=AWS}" ;;
  *//storage.googleapis.com | *//storage.googleapis.com/) : "${RCLONE_S3_PROVIDER:=GCS}" ;;
  *) : "${RCLONE_S3_PROVIDER:=Other}" ;;
  esac
  if [ -z "$RCLONE_S3_ENV_AUTH" ]; then
    export AWS_EC2_METADATA_DISABLED=true
    identity=$AWS_ACCESS_KEY_ID$AWS_WEB_IDENTITY_TOKEN_FILE$AWS_SHARED_CREDENTIALS_FILE
    identity=$identity$AWS_CONTAINER_CREDENTIALS_FULL_URI$AWS_CONTAINER_CREDENTIALS_RELATIVE_URI
    [ -z "$identity" ] || export RCLONE_S3_ENV_AUTH=true
  fi
  # Under KMS an ETag is not the content's MD5. The server still checks each upload against its Content-MD5.
  export RCLONE_IGNORE_CHECKSUM="${RCLONE_IGNORE_CHECKSUM:-true}"
  export RCLONE_S3_USE_MULTIPART_ETAG="${RCLONE_S3_USE_MULTIPART_ETAG:-false}"
  export RCLONE_CONFIG_S3_TYPE=s3 RCLONE_S3_ENDPOINT RCLONE_S3_REGION RCLONE_S3_PROVIDER RCLONE_S3_NO_CHECK_BUCKET=true
}

set_up_gs() {
  [ -z "$GOOGLE_BASE_URL" ] || export RCLONE_GCS_ENDPOINT="${RCLONE_GCS_ENDPOINT:-${GOOGLE_BASE_URL%/}/storage/v1/}"
  export RCLONE_GCS_SERVICE_ACCOUNT_CREDENTIALS="${RCLONE_GCS_SERVICE_ACCOUNT_CREDENTIALS:-$GOOGLE_SERVICE_ACCOUNT_KEY}"
  [ -z "$GOOGLE_APPLICATION_CREDENTIALS" ] || export RCLONE_GCS_ENV_AUTH="${RCLONE_GCS_ENV_AUTH:-true}"
  identity=$RCLONE_GCS_SERVICE_ACCOUNT_CREDENTIALS$RCLONE_GCS_SERVICE_ACCOUNT_FILE$RCLONE_GCS_ACCESS_TOKEN
  [ -n "$identity" ] || [ "$RCLONE_GCS_ENV_AUTH" = true ] || export RCLONE_GCS_ANONYMOUS=true
  # A bucket with uniform access refuses the ACL that rclone would otherwise send.
  export RCLONE_GCS_BUCKET_POLICY_ONLY="${RCLONE_GCS_BUCKET_POLICY_ONLY:-true}"
  export RCLONE_CONFIG_GS_TYPE=gcs RCLONE_GCS_NO_CHECK_BUCKET=true
}

set_up_az() {
  : "${RCLONE_AZUREBLOB_ACCOUNT:=$AZURE_STORAGE_ACCOUNT_NAME}" "${RCLONE_AZUREBLOB_KEY:=$AZURE_STORAGE_ACCOUNT_KEY}"
  : "${RCLONE_AZUREBLOB_ENDPOINT:=${AZURE_STORAGE_ENDPOINT:-https://$RCLONE_AZUREBLOB_ACCOUNT.blob.core.windows.net}}"
  if [ -n "$AZURE_STORAGE_SAS_TOKEN" ]; then
    export RCLONE_AZUREBLOB_SAS_URL="${RCLONE_AZUREBLOB_SAS_URL:-$RCLONE_AZUREBLOB_ENDPOINT?${AZURE_STORAGE_SAS_TOKEN#\?}}"
  fi
  keys=$RCLONE_AZUREBLOB_KEY$RCLONE_AZUREBLOB_SAS_URL$RCLONE_AZUREBLOB_CONNECTION_STRING
  if [ -z "$keys" ] && [ -n "$AZURE_CLIENT_SECRET$AZURE_FEDERATED_TOKEN_FILE" ]; then
    export RCLONE_AZUREBLOB_ENV_AUTH="${RCLONE_AZUREBLOB_ENV_AUTH:-true}"
  fi
  export RCLONE_CONFIG_AZ_TYPE=azureblob RCLONE_AZUREBLOB_NO_CHECK_CONTAINER=true
  export RCLONE_AZUREBLOB_ACCOUNT RCLONE_AZUREBLOB_KEY RCLONE_AZUREBLOB_ENDPOINT
}

for argument; do
  case $argument in s3://* | gs://* | az://*) argument=${argument%%://*}:${argument#*://} ;; esac
  case $argument in s3:* | gs:* | az:*) "set_up_${argument%%:*}" ;; esac
  shift && set -- "$@" "$argument"
done

# rclone fails on AWS_CA_BUNDLE, and takes RCLONE_VERSION, which images set for their own build, for a flag.
[ -z "$AWS_CA_BUNDLE" ] || export SSL_CERT_FILE="$AWS_CA_BUNDLE"
unset AWS_CA_BUNDLE RCLONE_VERSION
[ -n "$SSL_CERT_FILE" ] || [ ! -f /tao/work/bin/ca.crt ] || export SSL_CERT_FILE=/tao/work/bin/ca.crt

export RCLONE_CONFIG=/dev/null RCLONE_CACHE_DIR=/tao/work/cache RCLONE_TEMP_DIR=/tao/work
export RCLONE_CONTIMEOUT="${RCLONE_CONTIMEOUT:-15s}" RCLONE_BUFFER_SIZE="${RCLONE_BUFFER_SIZE:-4M}"

[ ! -x /tao/work/bin/rclone ] || exec /tao/work/bin/rclone "$@"
exec rclone "$@"
