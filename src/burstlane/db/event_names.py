"""This module gives the name under which each kind of event waits in the inbox.

Each quoted name is in users' databases and never changes. The classes' own names may.
"""

from burstlane.model import events, native
from burstlane.model.workload import continuation

EVENT_TYPES: dict[str, type[events.Event]] = {
    "Configured": events.Configured,
    "Submitted": events.Submitted,
    "CancelRequested": events.CancelRequested,
    "MemberStarted": events.MemberStarted,
    "Checkpointed": events.Checkpointed,
    "AttemptWarned": events.AttemptWarned,
    "MemberExited": events.MemberExited,
    "NodeLaunched": events.NodeLaunched,
    "LaunchRefused": events.LaunchRefused,
    "NodeJoined": events.NodeJoined,
    "NodeNeverJoined": events.NodeNeverJoined,
    "NodeFailed": events.NodeFailed,
    "NodeDraining": events.NodeDraining,
    "NodeGone": events.NodeGone,
    "NodePriced": events.NodePriced,
    "OrphanRemoved": events.OrphanRemoved,
    "LaunchDelayed": events.LaunchDelayed,
    "OffersChanged": events.OffersChanged,
    "TasksRecovered": events.TasksRecovered,
    "LeftoverRemoved": events.LeftoverRemoved,
    "ReleaseRequested": events.ReleaseRequested,
    "RentingResumed": events.RentingResumed,
    "CheckpointsCopied": continuation.CheckpointsCopied,
    "CheckpointsUnavailable": continuation.CheckpointsUnavailable,
    "StoresLocated": events.StoresLocated,
    "PathChecked": events.PathChecked,
    "BytesSentHome": events.BytesSentHome,
    "CopyDeleted": events.CopyDeleted,
    "AttemptsFound": events.AttemptsFound,
    "SpendFound": events.SpendFound,
    "Reconciled": events.Reconciled,
    "ResumeRequested": events.ResumeRequested,
    "ReplicaReady": events.ReplicaReady,
    "ReplicaLeaving": events.ReplicaLeaving,
    "MemberMeasured": events.MemberMeasured,
    "RequestsServed": events.RequestsServed,
    "GatewayHeard": events.GatewayHeard,
    "Surveyed": events.Surveyed,
    "SurveyFailed": events.SurveyFailed,
    "TicketWaits": events.TicketWaits,
    "TicketWithdrawn": events.TicketWithdrawn,
    "AttemptPlaced": events.AttemptPlaced,
    "Adopted": events.Adopted,
    "AdoptionRefused": events.AdoptionRefused,
    "AdoptionEnded": events.AdoptionEnded,
    "UsageSeen": events.UsageSeen,
    "NativeGpusMeasured": events.NativeGpusMeasured,
    "JobWaited": events.JobWaited,
    "NativeUseBooked": native.NativeUseBooked,
    "NativeTasksSeen": native.NativeTasksSeen,
    "NativeJobLeft": native.NativeJobLeft,
}

STORED_NAMES = {event_type: name for name, event_type in EVENT_TYPES.items()}
