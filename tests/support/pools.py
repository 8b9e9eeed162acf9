"""These helpers make pools without a whole config."""

from pydantic import TypeAdapter

from burstlane.model.config.pool_types import AnyPool
from burstlane.model.providers.built_in import BUILT_IN_CLOUDS

_POOLS = TypeAdapter(AnyPool)


def pool_of(**keys):
    """Return the pool that these keys describe, of the class that they select."""
    return _POOLS.validate_python(keys)


def passing_for(sandbox, cloud, **changes):
    """Return a real cloud's pool that keeps a sandbox's settings, for a pretend cloud to play."""
    pool = BUILT_IN_CLOUDS[cloud].model_construct(set(sandbox.model_fields_set))
    vars(pool).update(vars(sandbox), cloud=cloud, **changes)
    return pool
