"""These tests cover leases that a tight budget has cut to the length of their work."""

from burstlane.model.events import NodeGone
from tests.support.policy import burst, home, offer
from tests.support.simulated import Simulation


def on_a_short_lease(folder, nodes):
    """A node costs a cent a second. The cap is ten times the 30 s expected, and a little."""
    pool = burst(offer(spot=None, on_demand=36), boot_time=20)
    world = Simulation(folder, pools={"home": home(gpus=0), "london": pool})
    spec = {"checkpoint": "auto", "duration": "10s", "max_cost": 3.02 * nodes, "nodes": nodes}
    world.submit("a", takes=10, **spec)
    world.run()
    return world


def run_out(world, name):
    world.cloud.terminate(name, "lease")
    world.tell(NodeGone, name, "lease")


def test_work_whose_node_boots_too_slowly_for_its_lease_gets_a_longer_one(tmp_path):
    world = on_a_short_lease(tmp_path, nodes=1)
    first_ends = {}
    for _ in range(40):
        for name in list(world.cloud.booting):
            world.cloud.booting[name] = world.cloud.vms[name].started_at + 60
            # It hears of no renewal until it is up.
            first_ends.setdefault(name, world.controller.state.nodes[name].lease_end)
            if world.clock.now() >= first_ends[name]:
                run_out(world, name)
        world.run(5)
    assert (world.workload("a").state, len(world.cloud.vms)) == ("succeeded", 2)


def test_nodes_that_had_no_time_to_join_do_not_close_their_pool(tmp_path):
    world = on_a_short_lease(tmp_path, nodes=3)
    world.clock.elapsed += 31
    for name in list(world.cloud.vms):
        run_out(world, name)
    world.run(100)
    assert (world.workload("a").state, len(world.cloud.vms)) == ("succeeded", 6)
