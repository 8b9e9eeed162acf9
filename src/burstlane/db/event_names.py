"""The name under which each kind of event waits in the inbox.

Each quoted name is in users' databases and never changes. The classes' own names may.
"""

from burstlane.model import (
    cloud_events,
    data_events,
    events,
    price_events,
    recovery,
    replica_events,
)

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
    "NodePriced": price_events.NodePriced,
    "OrphanRemoved": events.OrphanRemoved,
    "LaunchDelayed": cloud_events.LaunchDelayed,
    "OffersChanged": cloud_events.OffersChanged,
    "TasksRecovered": cloud_events.TasksRecovered,
    "LeftoverRemoved": cloud_events.LeftoverRemoved,
    "ReleaseRequested": cloud_events.ReleaseRequested,
    "RentingResumed": cloud_events.RentingResumed,
    "StoresLocated": data_events.StoresLocated,
    "PathChecked": data_events.PathChecked,
    "CopyDeleted": data_events.CopyDeleted,
    "AttemptsFound": recovery.AttemptsFound,
    "SpendFound": recovery.SpendFound,
    "Reconciled": recovery.Reconciled,
    "ResumeRequested": recovery.ResumeRequested,
    "ReplicaReady": replica_events.ReplicaReady,
    "ReplicaLeaving": replica_events.ReplicaLeaving,
    "MemberMeasured": replica_events.MemberMeasured,
    "RequestsServed": replica_events.RequestsServed,
    "GatewayHeard": replica_events.GatewayHeard,
    "Surveyed": events.Surveyed,
    "SurveyFailed": events.SurveyFailed,
    "TicketWaits": events.TicketWaits,
    "TicketWithdrawn": events.TicketWithdrawn,
    "AttemptPlaced": events.AttemptPlaced,
    "Adopted": events.Adopted,
    "AdoptionRefused": events.AdoptionRefused,
    "AdoptionEnded": events.AdoptionEnded,
    "UsageSeen": events.UsageSeen,
    "JobWaited": events.JobWaited,
}

STORED_NAMES = {event_type: name for name, event_type in EVENT_TYPES.items()}
