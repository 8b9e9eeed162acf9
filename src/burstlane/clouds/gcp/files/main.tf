# One burst pool on Google Cloud.

terraform {
  required_providers {
    google = { source = "hashicorp/google" }
  }
}

variable "name" { type = string }
variable "slug" { type = string }
variable "project" { type = string }
variable "region" { type = string }
variable "controller" { type = string }
variable "home_ranges" { type = list(string) }
variable "direct" { type = bool }
variable "public_address" { type = bool }
variable "disk_key" { type = string }

variable "ssh_rule_prefix" {
  description = "How the names of the rules begin by which the server opens port 22 to itself"
  type        = string
}

variable "range" {
  description = "The subnet's addresses, or null where the pool names a network of your own"
  type        = string
}

variable "identity" {
  description = "The nodes' service account, or null for none"
  type        = string
}

resource "google_project_service" "needed" {
  for_each           = toset(["compute", "dns", "servicedirectory", "iam", "storage", "workflows", "workflowexecutions", "cloudscheduler", "cloudbilling", "orgpolicy", "workloadidentity"])
  project            = var.project
  service            = "${each.key}.googleapis.com"
  disable_on_destroy = false
}

resource "google_storage_bucket" "store" {
  project                     = var.project
  name                        = "burstlane-${var.slug}-${substr(sha256(var.project), 0, 12)}"
  location                    = var.region
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"

  # By default every deleted checkpoint would be kept, and billed, for seven more days.
  soft_delete_policy {
    retention_duration_seconds = 0
  }

  lifecycle_rule {
    action { type = "AbortIncompleteMultipartUpload" }
    condition { age = 1 }
  }

  depends_on = [google_project_service.needed]
}

locals {
  store = "gs://${google_storage_bucket.store.name}"
}

output "name" { value = var.name }
output "project" { value = var.project }
output "region" { value = var.region }
output "bucket" { value = local.store }
output "keys" { value = { store = local.store, gcp = { project = var.project } } }
