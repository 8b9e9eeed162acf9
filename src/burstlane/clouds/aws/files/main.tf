# burstlane on AWS: the roles and guard rails. regions.tf adds each region's network, bucket and
# reaper. After `apply`, `terraform output -raw pool_keys` prints what the pools' config needs.

terraform {
  required_version = ">= 1.5"

  required_providers {
    aws     = { source = "hashicorp/aws", version = ">= 6.0, < 7.0" }
    archive = { source = "hashicorp/archive", version = ">= 2.2" }
  }
}

variable "controller_principals" {
  description = "ARNs that may assume the controller's role. By default, whoever this account allows."
  type        = list(string)
  default     = []
}

variable "organization_target" {
  description = "An account or unit to bind by the guard rails as a service control policy."
  type        = string
  default     = null
}

variable "cidrs" {
  description = "Each region's network, a /16 that home does not use."
  type        = map(string)
  default     = {}
}

variable "nat_gateway" {
  description = "A way out for nodes with no public address, billed by the hour. Turn it off where a VPN leads home."
  type        = bool
  default     = true
}

variable "interface_endpoints" {
  description = "Services that joined nodes reach at private addresses. Each is billed by the hour and the GB."
  type        = list(string)
  default     = ["s3", "ecr.api", "ecr.dkr"]
}

variable "home_cidrs" {
  description = "Home's networks, which may reach the nodes over your own VPN."
  type        = list(string)
  default     = []
}

data "aws_caller_identity" "this" {}

data "aws_partition" "this" {}

locals {
  arn     = "arn:${data.aws_partition.this.partition}"
  account = data.aws_caller_identity.this.account_id
  trust = {
    for name, principal in {
      controller = { AWS = coalescelist(var.controller_principals, ["${local.arn}:iam::${local.account}:root"]) }
      node       = { Service = ["ec2.amazonaws.com"] }
      reaper     = { Service = ["lambda.amazonaws.com"] }
      } : name => jsonencode({
        Version   = "2012-10-17"
        Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = principal }]
    })
  }
  guard_rails = jsonencode(jsondecode(file("${path.module}/guard-rails.json")))
  direct      = jsondecode(file("${path.module}/direct-policy.json"))
}

resource "aws_iam_role" "controller" {
  name               = "burstlane-controller"
  assume_role_policy = local.trust.controller
}

resource "aws_iam_policy" "controller" {
  name   = "burstlane-controller"
  policy = jsonencode(jsondecode(file("${path.module}/controller-policy.json")))
}

resource "aws_iam_policy" "guard_rails" {
  name   = "burstlane-guard-rails"
  policy = local.guard_rails
}

resource "aws_iam_role_policy_attachment" "controller" {
  for_each = {
    controller  = aws_iam_policy.controller.arn
    guard_rails = aws_iam_policy.guard_rails.arn
  }
  role       = aws_iam_role.controller.name
  policy_arn = each.value
}

resource "aws_iam_role_policy" "direct" {
  count  = length(local.direct.Statement) > 0 ? 1 : 0
  name   = "direct-nodes"
  role   = aws_iam_role.controller.id
  policy = jsonencode(local.direct)
}

resource "aws_iam_role_policy" "buckets" {
  name = "buckets"
  role = aws_iam_role.controller.id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Effect   = "Allow"
        Action   = ["s3:GetBucketLocation", "s3:ListBucket", "s3:ListBucketMultipartUploads"]
        Resource = [for region in local.regions : region.bucket_arn]
      },
      {
        Effect   = "Allow"
        Action   = ["s3:AbortMultipartUpload", "s3:DeleteObject", "s3:GetObject", "s3:PutObject"]
        Resource = [for region in local.regions : "${region.bucket_arn}/*"]
      },
    ]
  })
}

resource "aws_organizations_policy" "guard_rails" {
  count   = var.organization_target == null ? 0 : 1
  name    = "burstlane-guard-rails"
  content = local.guard_rails
}

resource "aws_organizations_policy_attachment" "guard_rails" {
  count     = var.organization_target == null ? 0 : 1
  policy_id = aws_organizations_policy.guard_rails[0].id
  target_id = var.organization_target
}

# It has no permissions: every job on a node could use them.
resource "aws_iam_role" "node" {
  name               = "burstlane-node"
  assume_role_policy = local.trust.node
}

resource "aws_iam_instance_profile" "node" {
  name = aws_iam_role.node.name
  role = aws_iam_role.node.name
}

resource "aws_iam_role" "reaper" {
  name               = "burstlane-reaper"
  assume_role_policy = local.trust.reaper
}

resource "aws_iam_role_policy" "reaper" {
  name   = "reap"
  role   = aws_iam_role.reaper.id
  policy = jsonencode(jsondecode(file("${path.module}/reaper-policy.json")))
}

output "pool_keys" {
  description = "To merge into `pools` in burstlane.yaml."
  value = yamlencode({
    for name, pool in local.pools : name => {
      network  = local.regions[pool.region].network
      subnets  = pool.public ? local.regions[pool.region].public_subnets : local.regions[pool.region].subnets
      identity = aws_iam_instance_profile.node.name
      store    = "s3://${local.regions[pool.region].bucket}"
      aws = {
        role = aws_iam_role.controller.arn
        security_groups = compact([
          lookup(local.regions[pool.region].ssh_groups, name, ""),
          local.regions[pool.region].security_group,
        ])
      }
    }
  })
}

output "buckets" {
  value = { for name, region in local.regions : name => "s3://${region.bucket}" }
}

output "node_addresses" {
  description = "Where each region's private nodes appear to come from, for the firewall at home."
  value       = { for name, region in local.regions : name => region.public_addresses }
}
