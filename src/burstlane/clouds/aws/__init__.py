"""This folder holds everything that calls AWS, through botocore: EC2, prices, S3 and set-up."""
