"""What `burstlane connect gcp` creates: a network, a bucket with its signer, and the reaper."""

from burstlane.clouds.gcp.connect.connector import GcpConnector

CONNECTOR = GcpConnector
