"""What `burstlane connect gcp` creates: a network, a bucket with its signer, and the reaper."""
