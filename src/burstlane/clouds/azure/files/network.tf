# Nodes reach storage by its endpoints and, unless they have a public address, all else through NAT.

locals {
  networks  = var.range == null ? 0 : 1
  gateways  = var.public_address ? 0 : local.networks
  endpoints = var.direct ? 0 : local.networks
  rules = {
    nodes-and-home = { priority = 100, access = "Allow", source = null, sources = concat([var.range], var.home_ranges) }
    # Azure's own rules would let in every peered network.
    nothing-else = { priority = 4000, access = "Deny", source = "*", sources = null }
  }
}

resource "azurerm_virtual_network" "nodes" {
  count               = local.networks
  name                = "burstlane-${var.slug}"
  resource_group_name = local.group
  location            = var.region
  address_space       = [var.range]
}

resource "azurerm_subnet" "nodes" {
  count                           = local.networks
  name                            = "nodes"
  resource_group_name             = local.group
  virtual_network_name            = azurerm_virtual_network.nodes[0].name
  address_prefixes                = [var.range]
  service_endpoints               = ["Microsoft.Storage"]
  default_outbound_access_enabled = false
}

resource "azurerm_network_security_group" "nodes" {
  count               = local.networks
  name                = "burstlane-${var.slug}"
  resource_group_name = local.group
  location            = var.region

  dynamic "security_rule" {
    for_each = { for name, rule in local.rules : name => rule if !var.direct }
    content {
      name                       = security_rule.key
      priority                   = security_rule.value.priority
      direction                  = "Inbound"
      access                     = security_rule.value.access
      protocol                   = "*"
      source_address_prefix      = security_rule.value.source
      source_address_prefixes    = security_rule.value.sources
      source_port_range          = "*"
      destination_address_prefix = "*"
      destination_port_range     = "*"
    }
  }
}

# For direct nodes the server adds a rule for port 22, which rules inside the group would undo.
resource "azurerm_network_security_rule" "nodes" {
  for_each                    = { for name, rule in local.rules : name => rule if var.direct && var.range != null }
  resource_group_name         = local.group
  network_security_group_name = azurerm_network_security_group.nodes[0].name
  name                        = each.key
  priority                    = each.value.priority
  direction                   = "Inbound"
  access                      = each.value.access
  protocol                    = "*"
  source_address_prefix       = each.value.source
  source_address_prefixes     = each.value.sources
  source_port_range           = "*"
  destination_address_prefix  = "*"
  destination_port_range      = "*"
}

resource "azurerm_subnet_network_security_group_association" "nodes" {
  count                     = local.networks
  subnet_id                 = azurerm_subnet.nodes[0].id
  network_security_group_id = azurerm_network_security_group.nodes[0].id
}

resource "azurerm_public_ip" "nat" {
  count               = local.gateways
  name                = "burstlane-${var.slug}-nat"
  resource_group_name = local.group
  location            = var.region
  allocation_method   = "Static"
  sku                 = "Standard"
}

resource "azurerm_nat_gateway" "nodes" {
  count               = local.gateways
  name                = "burstlane-${var.slug}"
  resource_group_name = local.group
  location            = var.region
}

resource "azurerm_nat_gateway_public_ip_association" "nodes" {
  count                = local.gateways
  nat_gateway_id       = azurerm_nat_gateway.nodes[0].id
  public_ip_address_id = azurerm_public_ip.nat[0].id
}

resource "azurerm_subnet_nat_gateway_association" "nodes" {
  count          = local.gateways
  subnet_id      = azurerm_subnet.nodes[0].id
  nat_gateway_id = azurerm_nat_gateway.nodes[0].id
}

# A sealed joined node refuses public addresses, so the storage account gets a private one.

resource "azurerm_private_dns_zone" "store" {
  count               = local.endpoints
  name                = "privatelink.blob.core.windows.net"
  resource_group_name = local.group
}

resource "azurerm_private_dns_zone_virtual_network_link" "store" {
  count                 = local.endpoints
  name                  = "burstlane-${var.slug}"
  resource_group_name   = local.group
  private_dns_zone_name = azurerm_private_dns_zone.store[0].name
  virtual_network_id    = azurerm_virtual_network.nodes[0].id
}

resource "azurerm_private_endpoint" "store" {
  count               = local.endpoints
  name                = "burstlane-${var.slug}-store"
  resource_group_name = local.group
  location            = var.region
  subnet_id           = azurerm_subnet.nodes[0].id

  private_service_connection {
    name                           = "blob"
    private_connection_resource_id = azurerm_storage_account.store.id
    subresource_names              = ["blob"]
    is_manual_connection           = false
  }

  private_dns_zone_group {
    name                 = "blob"
    private_dns_zone_ids = [azurerm_private_dns_zone.store[0].id]
  }
}
