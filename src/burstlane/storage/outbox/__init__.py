"""An attempt's files go to an outbox in its pool's bucket while no server answers.

The server gives each member of an attempt a permit in advance, to upload numbered objects, its
slots, below `outbox/ATTEMPT/RANK/`. With the server away, each write goes to a slot, and an index
says which key each slot stands for. The server later moves them to those keys: when the member
reaches it again, or else before it judges how the attempt ended (`control/outboxes`).

So a node never writes where another attempt reads, and only the server adds to a manifest log.
"""

# The variable that names the folder which a member's processes share for this.
OUTBOX_VARIABLE = "BURSTLANE_OUTBOX"
OUTBOXES = "outbox"
# The first slots hold versions of the index in turn, as Google allows one write a second to a name.
INDEX_SLOTS = 8


def outbox_key(attempt: str, rank: int) -> str:
    return f"{OUTBOXES}/{attempt}/{rank}"
