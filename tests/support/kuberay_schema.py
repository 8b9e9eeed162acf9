"""These are the fields of a RayJob in KubeRay's API `ray.io/v1`, with their types and defaults.

KubeRay publishes its schema in no Python package. These facts were taken from the types from which
it generates that schema: rayjob_types.go and raycluster_types.go, in ray-operator/apis/ray/v1.
Kubernetes' own types, and the sections that burstlane neither reads nor writes, are left open.
"""

_OPEN = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_TEXT, _FLAG, _FRACTION = ({"type": name} for name in ("string", "boolean", "number"))
_COUNT = {"type": "integer", "format": "int32"}
_TEXTS = {"type": "object", "additionalProperties": _TEXT}


def _object(*required, **properties):
    return {"type": "object", "required": list(required), "properties": properties}


_WORKERS = _object(
    *("groupName", "minReplicas", "maxReplicas", "template"),
    groupName=_TEXT,
    suspend=_FLAG,
    replicas=_COUNT | {"default": 0},
    minReplicas=_COUNT | {"default": 0},
    maxReplicas=_COUNT | {"default": 2**31 - 1},
    numOfHosts=_COUNT | {"default": 1},
    idleTimeoutSeconds=_COUNT,
    **dict.fromkeys(("rayStartParams", "resources", "labels"), _TEXTS),
    **dict.fromkeys(("template", "scaleStrategy"), _OPEN),
)
_HEAD = _object(
    "template",
    enableIngress=_FLAG,
    serviceType=_TEXT,
    **dict.fromkeys(("rayStartParams", "resources", "labels"), _TEXTS),
    **dict.fromkeys(("template", "headService"), _OPEN),
)
_CLUSTER = _object(
    "headGroupSpec",
    headGroupSpec=_HEAD,
    workerGroupSpecs={"type": "array", "items": _WORKERS},
    headServiceAnnotations=_TEXTS,
    **dict.fromkeys(("suspend", "enableInTreeAutoscaling"), _FLAG),
    **dict.fromkeys(("managedBy", "rayVersion"), _TEXT),
    **dict.fromkeys(("autoscalerOptions", "gcsFaultToleranceOptions"), _OPEN),
)
_SPEC = _object(
    rayClusterSpec=_CLUSTER,
    activeDeadlineSeconds=_COUNT,
    submissionMode=_TEXT | {"default": "K8sJobMode"},
    **dict.fromkeys(("backoffLimit", "ttlSecondsAfterFinished"), _COUNT | {"default": 0}),
    **dict.fromkeys(("suspend", "shutdownAfterJobFinishes"), _FLAG),
    **dict.fromkeys(("clusterSelector", "metadata"), _TEXTS),
    **dict.fromkeys(("entrypoint", "entrypointResources", "runtimeEnvYAML"), _TEXT),
    **dict.fromkeys(("jobId", "managedBy"), _TEXT),
    **dict.fromkeys(("entrypointNumCpus", "entrypointNumGpus"), _FRACTION),
    **dict.fromkeys(("submitterPodTemplate", "submitterConfig", "deletionStrategy"), _OPEN),
)
_STATUS = _object(
    observedGeneration={"type": "integer", "format": "int64"},
    **dict.fromkeys(("jobDeploymentStatus", "jobStatus", "reason", "message"), _TEXT),
    **dict.fromkeys(("jobId", "rayClusterName", "dashboardURL", "startTime", "endTime"), _TEXT),
    **dict.fromkeys(("succeeded", "failed"), _COUNT | {"default": 0}),
    **dict.fromkeys(("rayJobInfo", "rayClusterStatus"), _OPEN),
)
RAY_JOB = _object(spec=_SPEC, status=_STATUS)

# The schema takes any text in these fields. These are the constants that the controller writes.
RAY_JOB_VALUES = {
    "status.jobStatus": {"PENDING", "RUNNING", "STOPPED", "SUCCEEDED", "FAILED"},
    "status.jobDeploymentStatus": {
        *("Initializing", "Waiting", "Running", "Retrying", "Suspending", "Suspended"),
        *("Complete", "Failed", "ValidationFailed"),
    },
}
