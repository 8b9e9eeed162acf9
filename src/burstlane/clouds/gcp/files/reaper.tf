# Once a minute, deletes the machines whose lease is over. It needs nothing at home.

data "google_compute_zones" "region" {
  project    = var.project
  region     = var.region
  depends_on = [google_project_service.needed]
}

resource "google_service_account" "reaper" {
  project    = var.project
  account_id = "bl-reaper-${var.slug}"
  depends_on = [google_project_service.needed]
}

# In a new project, Workflows' own agent does not exist until it is asked for.
resource "google_workload_identity_service_agent" "workflows" {
  parent     = "projects/${data.google_project.this.number}/locations/global/serviceProducers/workflows.googleapis.com"
  depends_on = [google_project_service.needed]
}

resource "google_project_iam_member" "workflows_agent" {
  project    = var.project
  role       = "roles/workflows.serviceAgent"
  member     = "serviceAccount:service-${data.google_project.this.number}@gcp-sa-workflows.iam.gserviceaccount.com"
  depends_on = [google_workload_identity_service_agent.workflows]
}

resource "google_workflows_workflow" "reaper" {
  project             = var.project
  name                = "burstlane-reaper-${var.slug}"
  region              = var.region
  service_account     = google_service_account.reaper.id
  source_contents     = file("${path.module}/reaper.yaml")
  deletion_protection = false
  depends_on          = [google_project_iam_member.workflows_agent]
}

resource "google_project_iam_member" "start_reaper" {
  project = var.project
  role    = "roles/workflows.invoker"
  member  = local.reaper
}

resource "google_cloud_scheduler_job" "reaper" {
  project  = var.project
  name     = "burstlane-reaper-${var.slug}"
  region   = var.region
  schedule = "* * * * *"

  http_target {
    http_method = "POST"
    uri         = "https://workflowexecutions.googleapis.com/v1/${google_workflows_workflow.reaper.id}/executions"
    headers     = { "Content-Type" = "application/json" }
    body        = base64encode(jsonencode({ argument = jsonencode({ project = var.project, zones = data.google_compute_zones.region.names }) }))

    oauth_token {
      service_account_email = google_service_account.reaper.email
    }
  }
}
