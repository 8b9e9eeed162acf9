"""What `burstlane connect azure` creates: a resource group with a network, storage and reaper."""

from burstlane.clouds.azure.connect.connector import AzureConnector

CONNECTOR = AzureConnector
