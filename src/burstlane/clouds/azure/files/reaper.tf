# Once a minute, deletes the machines whose lease is over. It needs nothing at home.

locals {
  as_itself = { type = "ManagedServiceIdentity", audience = "https://management.azure.com/" }
  is_ours   = join(", ", [for tag in ["installation", "pool", "node"] : "not(empty(item()?['tags']?['burstlane-${tag}']))"])
  # With its tag removed or mangled, a machine has no lease.
  lease_tag = "coalesce(item()?['tags']?['burstlane-lease-end'], '0')"
  lease_end = "int(if(isInt(${local.lease_tag}), ${local.lease_tag}, '0'))"
  now       = "div(sub(ticks(utcNow()), ticks('1970-01-01T00:00:00Z')), 10000000)"
}

resource "azurerm_logic_app_workflow" "reaper" {
  name                = "burstlane-reaper-${var.slug}"
  resource_group_name = local.group
  location            = var.region

  identity {
    type = "SystemAssigned"
  }
}

resource "azurerm_logic_app_trigger_recurrence" "reaper" {
  name         = "every-minute"
  logic_app_id = azurerm_logic_app_workflow.reaper.id
  frequency    = "Minute"
  interval     = 1
}

resource "azurerm_logic_app_action_custom" "list" {
  name         = "list"
  logic_app_id = azurerm_logic_app_workflow.reaper.id

  body = jsonencode({
    type     = "Http"
    runAfter = {}
    inputs = {
      method         = "GET"
      uri            = "https://management.azure.com${local.group_id}/providers/Microsoft.Compute/virtualMachines?api-version=2024-07-01"
      authentication = local.as_itself
    }
    runtimeConfiguration = { paginationPolicy = { minimumItemCount = 5000 } }
  })
}

# There is no grace: a node that has powered off is billed in full, and leases are renewed early.
resource "azurerm_logic_app_action_custom" "overdue" {
  name         = "overdue"
  logic_app_id = azurerm_logic_app_workflow.reaper.id

  body = jsonencode({
    type     = "Query"
    runAfter = { (azurerm_logic_app_action_custom.list.name) = ["Succeeded"] }
    inputs = {
      from  = "@body('list')?['value']"
      where = "@and(${local.is_ours}, less(${local.lease_end}, ${local.now}))"
    }
  })
}

resource "azurerm_logic_app_action_custom" "each" {
  name         = "each"
  logic_app_id = azurerm_logic_app_workflow.reaper.id

  body = jsonencode({
    type     = "Foreach"
    runAfter = { (azurerm_logic_app_action_custom.overdue.name) = ["Succeeded"] }
    foreach  = "@body('overdue')"
    actions = {
      delete = {
        type             = "Http"
        runAfter         = {}
        operationOptions = "DisableAsyncPattern"
        inputs = {
          method         = "DELETE"
          uri            = "https://management.azure.com@{items('each')['id']}?api-version=2024-07-01&forceDeletion=true"
          authentication = local.as_itself
        }
      }
    }
  })
}
