# One region's network. Nothing outside can call in, but for the server on a direct node's port 22.

terraform {
  required_providers {
    aws     = { source = "hashicorp/aws" }
    archive = { source = "hashicorp/archive" }
  }
}

variable "cidr" { type = string }
variable "zones" { type = list(string) }
variable "nat_gateway" { type = bool }
variable "interface_endpoints" { type = list(string) }
variable "home_cidrs" { type = list(string) }
variable "direct_pools" { type = list(string) }
variable "public_subnets" { type = bool }

data "aws_region" "this" {}

data "aws_caller_identity" "this" {}

# Not the Local Zones, which may lie in another country.
data "aws_availability_zones" "this" {
  state = "available"

  filter {
    name   = "zone-type"
    values = ["availability-zone"]
  }
}

locals {
  region = data.aws_region.this.region
  zones  = sort(coalescelist(var.zones, data.aws_availability_zones.this.names))
  # A zone's letter numbers its subnet, so that adding a zone moves no other.
  letters = split("", "abcdefghijklmno")
  tags    = { Name = "burstlane" }
  # It serves the NAT gateway and the public subnets.
  internet_gateways = var.nat_gateway || var.public_subnets ? 1 : 0
}

resource "aws_vpc" "this" {
  cidr_block           = var.cidr
  enable_dns_hostnames = true
  tags                 = local.tags
}

resource "aws_subnet" "nodes" {
  for_each          = toset(local.zones)
  vpc_id            = aws_vpc.this.id
  availability_zone = each.key
  cidr_block        = cidrsubnet(var.cidr, 4, index(local.letters, substr(each.key, -1, 1)))
  tags              = { Name = "burstlane-${each.key}" }
}

resource "aws_route_table" "nodes" {
  vpc_id = aws_vpc.this.id
  tags   = local.tags
}

resource "aws_route_table_association" "nodes" {
  for_each       = aws_subnet.nodes
  subnet_id      = each.value.id
  route_table_id = aws_route_table.nodes.id
}

resource "aws_security_group" "nodes" {
  name        = "burstlane-nodes"
  description = "burstlane nodes"
  vpc_id      = aws_vpc.this.id
}

# It has no rules here. The server keeps port 22 open to its own address in it, and in no other.
resource "aws_security_group" "ssh" {
  for_each    = toset(var.direct_pools)
  name        = "burstlane-ssh-${each.key}"
  description = "Port 22 of the direct nodes of one burstlane pool"
  vpc_id      = aws_vpc.this.id
  tags        = { burstlane-pool = each.key }
}

resource "aws_vpc_security_group_ingress_rule" "gang" {
  description                  = "The other nodes of a gang, and the service endpoints"
  security_group_id            = aws_security_group.nodes.id
  referenced_security_group_id = aws_security_group.nodes.id
  ip_protocol                  = "-1"
}

resource "aws_vpc_security_group_ingress_rule" "home" {
  for_each          = toset(var.home_cidrs)
  description       = "Home, over a VPN"
  security_group_id = aws_security_group.nodes.id
  cidr_ipv4         = each.key
  ip_protocol       = "-1"
}

resource "aws_vpc_security_group_egress_rule" "out" {
  description       = "Each node narrows this by the tier of its work"
  security_group_id = aws_security_group.nodes.id
  cidr_ipv4         = "0.0.0.0/0"
  ip_protocol       = "-1"
}

# Nodes may read from any bucket, where images and packages lie, and write only to this account's.
resource "aws_vpc_endpoint" "s3" {
  vpc_id          = aws_vpc.this.id
  service_name    = "com.amazonaws.${local.region}.s3"
  route_table_ids = concat([aws_route_table.nodes.id], aws_route_table.public[*].id)
  tags            = local.tags
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Effect    = "Allow"
        Principal = "*"
        Action    = ["s3:GetObject", "s3:ListBucket"]
        Resource  = "*"
      },
      {
        Effect    = "Allow"
        Principal = "*"
        Action    = "s3:*"
        Resource  = "*"
        Condition = { StringEquals = { "s3:ResourceAccount" = data.aws_caller_identity.this.account_id } }
      },
    ]
  })
}

resource "aws_vpc_endpoint" "interfaces" {
  for_each            = toset(var.interface_endpoints)
  vpc_id              = aws_vpc.this.id
  service_name        = "com.amazonaws.${local.region}.${each.key}"
  vpc_endpoint_type   = "Interface"
  subnet_ids          = [aws_subnet.nodes[local.zones[0]].id]
  security_group_ids  = [aws_security_group.nodes.id]
  private_dns_enabled = true
  tags                = local.tags
  # The gateway above is reached at S3's public addresses, which a sealed joined node refuses.
  policy = each.key == "s3" ? aws_vpc_endpoint.s3.policy : null

  dynamic "dns_options" {
    for_each = each.key == "s3" ? [1] : []
    content {
      private_dns_only_for_inbound_resolver_endpoint = false
    }
  }
}

resource "aws_internet_gateway" "this" {
  count  = local.internet_gateways
  vpc_id = aws_vpc.this.id
  tags   = local.tags
}

# For direct nodes with a public address, whose replies have to leave the way the call came.

resource "aws_subnet" "public" {
  for_each          = toset(var.public_subnets ? local.zones : [])
  vpc_id            = aws_vpc.this.id
  availability_zone = each.key
  cidr_block        = cidrsubnet(var.cidr, 4, 8 + index(local.letters, substr(each.key, -1, 1)))
  tags              = { Name = "burstlane-public-${each.key}" }
}

resource "aws_route_table" "public" {
  count  = var.public_subnets ? 1 : 0
  vpc_id = aws_vpc.this.id
  tags   = { Name = "burstlane-public" }
}

resource "aws_route" "public" {
  count                  = var.public_subnets ? 1 : 0
  route_table_id         = aws_route_table.public[0].id
  destination_cidr_block = "0.0.0.0/0"
  gateway_id             = aws_internet_gateway.this[0].id
}

resource "aws_route_table_association" "public" {
  for_each       = aws_subnet.public
  subnet_id      = each.value.id
  route_table_id = aws_route_table.public[0].id
}

# The way out for all other nodes.

resource "aws_subnet" "nat" {
  count             = var.nat_gateway ? 1 : 0
  vpc_id            = aws_vpc.this.id
  availability_zone = local.zones[0]
  cidr_block        = cidrsubnet(var.cidr, 8, 255)
  tags              = { Name = "burstlane-nat" }
}

resource "aws_route_table" "nat" {
  count  = var.nat_gateway ? 1 : 0
  vpc_id = aws_vpc.this.id
  tags   = { Name = "burstlane-nat" }

  route {
    cidr_block = "0.0.0.0/0"
    gateway_id = aws_internet_gateway.this[0].id
  }
}

resource "aws_route_table_association" "nat" {
  count          = var.nat_gateway ? 1 : 0
  subnet_id      = aws_subnet.nat[0].id
  route_table_id = aws_route_table.nat[0].id
}

resource "aws_eip" "nat" {
  count  = var.nat_gateway ? 1 : 0
  domain = "vpc"
  tags   = local.tags
}

resource "aws_nat_gateway" "this" {
  count         = var.nat_gateway ? 1 : 0
  allocation_id = aws_eip.nat[0].id
  subnet_id     = aws_subnet.nat[0].id
  tags          = local.tags
  depends_on    = [aws_internet_gateway.this]
}

resource "aws_route" "out" {
  count                  = var.nat_gateway ? 1 : 0
  route_table_id         = aws_route_table.nodes.id
  destination_cidr_block = "0.0.0.0/0"
  nat_gateway_id         = aws_nat_gateway.this[0].id
}

output "network" { value = aws_vpc.this.id }
output "subnets" { value = [for subnet in aws_subnet.nodes : subnet.id] }
output "public_subnets" { value = [for subnet in aws_subnet.public : subnet.id] }
output "ssh_groups" { value = { for pool, group in aws_security_group.ssh : pool => group.id } }
output "security_group" { value = aws_security_group.nodes.id }
output "public_addresses" { value = aws_eip.nat[*].public_ip }
