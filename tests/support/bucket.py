"""A bucket of the real MinIO."""


class Bucket:
    def __init__(self, minio):
        self.client, self.name = minio.client, minio.bucket()
        self.url = f"s3://{self.name}"
        self.results = {"results_root": f"{self.url}/results", "s3_conn_id": "lake"}

    def put(self, key, body):
        self.client.put_object(Bucket=self.name, Key=key, Body=body)
        return f"{self.url}/{key}"

    def names(self, prefix=""):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        return sorted(entry["Key"].removeprefix(prefix) for entry in listed)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key.removeprefix(f"{self.url}/"))["Body"].read()

    def remove(self):
        for key in self.names():
            self.client.delete_object(Bucket=self.name, Key=key)
        self.client.delete_bucket(Bucket=self.name)
