# The controller may make and delete machines in the pool's group. A node may do nothing:
# an identity that the nodes share could delete any of them. The reaper deletes them instead.

data "azurerm_subnet" "own" {
  count                = var.direct && var.subnet != null ? 1 : 0
  resource_group_name  = split("/", var.subnet)[4]
  virtual_network_name = split("/", var.subnet)[8]
  name                 = basename(var.subnet)
}

locals {
  roles = {
    change = concat(local.change, var.public_address ? ["Microsoft.Network/publicIPAddresses/write", "Microsoft.Network/publicIPAddresses/join/action"] : [], var.direct ? local.direct_change : [])
    use    = concat(local.use, var.direct ? local.direct_use : [])
    read   = local.read
    delete = local.delete
  }
  grants = merge(
    {
      controller-change = { role = "change", principal = var.controller, scope = local.group_id }
      controller-use    = { role = "use", principal = var.controller, scope = local.group_id }
      controller-read   = { role = "read", principal = var.controller, scope = data.azurerm_subscription.this.id }
      reaper-delete     = { role = "delete", principal = azurerm_logic_app_workflow.reaper.identity[0].principal_id, scope = local.group_id }
    },
    { for id in var.used : id => { role = "use", principal = var.controller, scope = id } },
    { for id in compact(data.azurerm_subnet.own[*].network_security_group_id) : "firewall" => { role = "use", principal = var.controller, scope = id } },
  )
}

resource "azurerm_role_definition" "role" {
  for_each          = local.roles
  name              = "burstlane ${var.slug} ${each.key} ${data.azurerm_subscription.this.subscription_id}"
  scope             = data.azurerm_subscription.this.id
  assignable_scopes = distinct(concat([data.azurerm_subscription.this.id], [for id in var.used : "/subscriptions/${split("/", id)[2]}"]))

  permissions {
    actions = each.value
  }
}

resource "azurerm_role_assignment" "grant" {
  for_each           = local.grants
  scope              = each.value.scope
  principal_id       = each.value.principal
  role_definition_id = azurerm_role_definition.role[each.value.role].role_definition_resource_id
}

resource "azurerm_role_assignment" "store" {
  scope                = azurerm_storage_account.store.id
  principal_id         = var.controller
  role_definition_name = "Storage Blob Data Contributor"
}
