# One burst pool on Azure.

terraform {
  required_providers {
    azurerm = { source = "hashicorp/azurerm" }
  }
}

variable "name" { type = string }
variable "slug" { type = string }
variable "region" { type = string }
variable "controller" { type = string }
variable "home_ranges" { type = list(string) }
variable "direct" { type = bool }
variable "public_address" { type = bool }

variable "resource_group" {
  description = "One of your own that holds nothing else, or null to make one"
  type        = string
}

variable "range" {
  description = "The subnet's addresses, or null where the pool names a network of your own"
  type        = string
}

variable "subnet" {
  description = "The id of a subnet of your own outside the group, in whose security group port 22 is opened"
  type        = string
}

variable "used" {
  description = "The ids of your own resources that the pool names"
  type        = list(string)
}

variable "tiers" {
  description = "The regions of each tier whose data may come to this pool"
  type        = map(list(string))
}

data "azurerm_subscription" "this" {}

resource "azurerm_resource_group" "pool" {
  count    = var.resource_group == null ? 1 : 0
  name     = "burstlane-${var.slug}"
  location = var.region
}

locals {
  group    = var.resource_group == null ? azurerm_resource_group.pool[0].name : var.resource_group
  group_id = "${data.azurerm_subscription.this.id}/resourceGroups/${local.group}"
}

resource "azurerm_storage_account" "store" {
  name                            = "burstlane${substr(sha256("${data.azurerm_subscription.this.id}/${var.slug}"), 0, 15)}"
  resource_group_name             = local.group
  location                        = var.region
  account_tier                    = "Standard"
  account_replication_type        = "LRS" # Geo-redundancy would copy the data to another region.
  shared_access_key_enabled       = false
  allow_nested_items_to_be_public = false
  min_tls_version                 = "TLS1_2"
}

resource "azurerm_storage_container" "store" {
  name               = "burstlane"
  storage_account_id = azurerm_storage_account.store.id
}

locals {
  store = { url = "az://${azurerm_storage_container.store.name}", account = azurerm_storage_account.store.name }
}

output "name" { value = var.name }
output "bucket" { value = local.store }

output "keys" {
  value = {
    store = local.store
    azure = { subscription = data.azurerm_subscription.this.subscription_id, resource_group = local.group }
  }
}
