"""The objects of Dynamic Resource Allocation, in the shape that NVIDIA's driver gives them."""

DRIVER = "gpu.nvidia.com"
API_VERSION = "resource.k8s.io/v1"
H100, A100 = ("NVIDIA H100 80GB HBM3", "80Gi", "9.0.0"), ("NVIDIA A100-SXM4-40GB", "40Gi", "8.0.0")


def _object(kind, name, spec):
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}


def _selectors(expressions):
    return [{"cel": {"expression": each}} for each in expressions]


def device_class(name=DRIVER, resource=None, *more, driver=DRIVER, kind="gpu"):
    own = f"device.driver == '{driver}' && device.attributes['{driver}'].type == '{kind}'"
    extended = {"extendedResourceName": resource} if resource else {}
    return _object("DeviceClass", name, {"selectors": _selectors([own, *more]), **extended})


def device(index, model=H100, kind="gpu", **fields):
    product, memory, capability = model
    attributes = {
        "type": {"string": kind},
        "index": {"int": index},
        "productName": {"string": product},
        "cudaComputeCapability": {"version": capability},
    }
    return {"name": f"{kind}-{index}", "attributes": attributes, "capacity": {"memory": {"value": memory}}, **fields}


def resource_slice(node, devices, *, driver=DRIVER, generation=1, slices=1):
    pool = {"name": node, "generation": generation, "resourceSliceCount": slices}
    spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": devices}
    return _object("ResourceSlice", f"{node}-{driver}-{generation}", spec)


def request(count, *expressions, of=DRIVER, name="gpus", **fields):
    exactly = {"deviceClassName": of, "allocationMode": "ExactCount", "count": count}
    return {"name": name, "exactly": exactly | {"selectors": _selectors(expressions)} | fields}


def template(name, *requests, **devices):
    return _object("ResourceClaimTemplate", name, {"spec": {"devices": {"requests": list(requests), **devices}}})


def claim(name, *requests):
    return _object("ResourceClaim", name, {"devices": {"requests": list(requests)}})


def allocation(node, names, *, driver=DRIVER, pod=None):
    """The status of a claim with one request."""
    results = [{"request": "gpus", "driver": driver, "pool": node, "device": name} for name in names]
    users = [{"resource": "pods", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}] if pod else []
    return {"allocation": {"devices": {"results": results}}, "reservedFor": users}


def claiming(name, field="resourceClaimTemplateName"):
    """The `pod_overlay` of a job whose GPUs come from a claim alone."""
    resources = {"claims": [{"name": "gpus"}], "limits": {"nvidia.com/gpu": None}, "requests": {"nvidia.com/gpu": None}}
    containers = [{"name": "tao", "resources": resources}]
    return {"spec": {"resourceClaims": [{"name": "gpus", field: name}], "containers": containers}}
