"""What `burstlane connect aws` creates: a security group, a bucket and the reaper."""

from burstlane.clouds.aws.connect.connector import AwsConnector

CONNECTOR = AwsConnector
