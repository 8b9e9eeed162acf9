# The controller may make and delete burstlane's machines in this region. A node may do nothing:
# no role can be kept to the machine that holds it, so one that deleted itself could delete others.

locals {
  id        = replace(var.slug, "-", "_")
  only_ours = templatefile("${path.module}/only-ours.cel", { project = var.project, region = var.region })
  roles = merge({
    change = concat(local.change, var.direct ? local.direct_change : [])
    use    = concat(local.use, var.public_address ? ["compute.subnetworks.useExternalIp"] : [], var.direct ? local.direct_use : [])
    delete = local.delete
    list   = local.list
  }, var.direct ? { firewall = local.direct_firewall } : {})
  only_our_rules = "resource.name.startsWith('projects/${var.project}/global/firewalls/${var.ssh_rule_prefix}')"
  reaper         = "serviceAccount:${google_service_account.reaper.email}"
  grants = {
    controller-change = { role = "change", member = var.controller, only_ours = true }
    controller-use    = { role = "use", member = var.controller, only_ours = false }
    reaper-delete     = { role = "delete", member = local.reaper, only_ours = true }
    reaper-list       = { role = "list", member = local.reaper, only_ours = false }
  }
}

resource "google_project_iam_custom_role" "role" {
  for_each    = local.roles
  project     = var.project
  role_id     = "burstlane_${local.id}_${each.key}"
  title       = "burstlane ${var.slug}: ${each.key}"
  permissions = each.value
  depends_on  = [google_project_service.needed]
}

resource "google_project_iam_member" "grant" {
  for_each = local.grants
  project  = var.project
  role     = google_project_iam_custom_role.role[each.value.role].name
  member   = each.value.member

  dynamic "condition" {
    for_each = each.value.only_ours ? [1] : []
    content {
      title      = "burstlane's machines in ${var.region}"
      expression = local.only_ours
    }
  }
}

resource "google_project_iam_member" "firewall" {
  count   = var.direct ? 1 : 0
  project = var.project
  role    = google_project_iam_custom_role.role["firewall"].name
  member  = var.controller

  condition {
    title      = "burstlane's rules for port 22"
    expression = local.only_our_rules
  }
}

resource "google_service_account_iam_member" "attach" {
  count              = var.identity == null ? 0 : 1
  service_account_id = "projects/${var.project}/serviceAccounts/${var.identity}"
  role               = "roles/iam.serviceAccountUser"
  member             = var.controller
}

resource "google_storage_bucket_iam_member" "controller" {
  for_each = toset(["roles/storage.objectUser", "roles/storage.legacyBucketReader"])
  bucket   = google_storage_bucket.store.name
  role     = each.key
  member   = var.controller
}

# The server signs nodes' URLs as itself, which with no key file takes this.
resource "google_service_account_iam_member" "signer" {
  count              = startswith(var.controller, "serviceAccount:") ? 1 : 0
  service_account_id = "projects/-/serviceAccounts/${trimprefix(var.controller, "serviceAccount:")}"
  role               = "roles/iam.serviceAccountTokenCreator"
  member             = var.controller
}

data "google_project" "this" {
  project_id = var.project
}

# It is Compute Engine's own agent that encrypts a disk.
resource "google_kms_crypto_key_iam_member" "disks" {
  count         = var.disk_key == null ? 0 : 1
  crypto_key_id = var.disk_key
  role          = "roles/cloudkms.cryptoKeyEncrypterDecrypter"
  member        = "serviceAccount:service-${data.google_project.this.number}@compute-system.iam.gserviceaccount.com"
  depends_on    = [google_project_service.needed]
}
