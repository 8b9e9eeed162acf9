"""This module builds a launch as the controller would hand it to a cloud."""

import time

from burstlane.clouds.cloud import Launch


def launch_of(cloud, *names, market="spot", installation="ours", lease_s=3600, **tags):
    offers = [offer for offer in cloud.offers() if offer.market == market]
    offer = next((offer for offer in offers if offer.shape.gpus), offers[0])
    boots = tuple(
        {
            "node": name,
            "contact": {"url": "http://127.0.0.1:1", "token": "SECRET", "address_file": None},
            "lease_end": time.time() + lease_s,
            "drain_s": 40,
            "attempts_dir": None,
            "join": "",
            "script": f"#!/bin/sh\necho '{name}' \"$HOME\" & <x> %41\n",
        }
        for name in names
    )
    about = {"environment": "burst", "workload_type": "training", "team": "vision", "job": "tune"}
    about |= {"job_id": "j1", "checkpoint": "s3://bucket/checkpoints/j1.0"}
    return Launch(offer, boots, about | {"installation": installation} | tags)
