# Nodes reach Google's APIs privately and, unless they have a public address, all else through NAT.

locals {
  networks  = var.range == null ? 0 : 1
  routers   = var.public_address ? 0 : local.networks
  endpoints = var.direct ? 0 : local.networks
}

resource "google_compute_network" "nodes" {
  count                   = local.networks
  project                 = var.project
  name                    = "burstlane-${var.slug}"
  auto_create_subnetworks = false
  depends_on              = [google_project_service.needed]
}

resource "google_compute_subnetwork" "nodes" {
  count                    = local.networks
  project                  = var.project
  name                     = "burstlane-${var.slug}"
  region                   = var.region
  network                  = google_compute_network.nodes[0].id
  ip_cidr_range            = var.range
  private_ip_google_access = true
}

resource "google_compute_router" "nodes" {
  count   = local.routers
  project = var.project
  name    = "burstlane-${var.slug}"
  region  = var.region
  network = google_compute_network.nodes[0].id
}

resource "google_compute_router_nat" "nodes" {
  count                              = local.routers
  project                            = var.project
  name                               = "burstlane-${var.slug}"
  region                             = var.region
  router                             = google_compute_router.nodes[0].name
  nat_ip_allocate_option             = "AUTO_ONLY"
  source_subnetwork_ip_ranges_to_nat = "ALL_SUBNETWORKS_ALL_IP_RANGES"
  enable_dynamic_port_allocation     = true
}

# All else that comes in is denied, but for the server's own rule for a direct node's port 22.
resource "google_compute_firewall" "nodes" {
  count         = local.networks
  project       = var.project
  name          = "burstlane-${var.slug}"
  network       = google_compute_network.nodes[0].id
  source_ranges = concat([var.range], var.home_ranges)
  target_tags   = ["burstlane"]

  allow { protocol = "all" }
}

# A sealed joined node refuses public addresses, so Cloud Storage gets a private one.

resource "google_compute_global_address" "storage" {
  count        = local.endpoints
  project      = var.project
  name         = "burstlane-${var.slug}-storage"
  network      = google_compute_network.nodes[0].id
  address_type = "INTERNAL"
  purpose      = "PRIVATE_SERVICE_CONNECT"
  address      = "100.127.255.254" # It has to lie outside every subnet.
}

resource "google_compute_global_forwarding_rule" "storage" {
  count                 = local.endpoints
  project               = var.project
  name                  = "bl${substr(sha256(var.slug), 0, 12)}" # Only letters and digits.
  network               = google_compute_network.nodes[0].id
  ip_address            = google_compute_global_address.storage[0].id
  target                = "vpc-sc"
  load_balancing_scheme = ""
  depends_on            = [google_compute_subnetwork.nodes]

  # By default it is registered in us-central1, which a policy on locations may forbid.
  service_directory_registrations {
    service_directory_region = var.region
  }
}

resource "google_dns_managed_zone" "storage" {
  count      = local.endpoints
  project    = var.project
  name       = "burstlane-${var.slug}-storage"
  dns_name   = "storage.googleapis.com."
  visibility = "private"

  private_visibility_config {
    networks { network_url = google_compute_network.nodes[0].id }
  }
}

resource "google_dns_record_set" "storage" {
  for_each     = toset(local.endpoints == 0 ? [] : ["storage", "*.storage"])
  project      = var.project
  managed_zone = google_dns_managed_zone.storage[0].name
  name         = "${each.key}.googleapis.com."
  type         = "A"
  ttl          = 300
  rrdatas      = [google_compute_global_address.storage[0].address]
}
