# Once a minute, deletes the machines whose lease is over. It needs nothing at home.

locals {
  steps = jsondecode(templatefile("${path.module}/reaper.json", { group_id = local.group_id }))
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

# A step can be made only after the one that it follows.

resource "azurerm_logic_app_action_custom" "list" {
  name         = "list"
  logic_app_id = azurerm_logic_app_workflow.reaper.id
  body         = jsonencode(local.steps.list)
}

resource "azurerm_logic_app_action_custom" "overdue" {
  name         = "overdue"
  logic_app_id = azurerm_logic_app_action_custom.list.logic_app_id
  body         = jsonencode(local.steps.overdue)
}

resource "azurerm_logic_app_action_custom" "each" {
  name         = "each"
  logic_app_id = azurerm_logic_app_action_custom.overdue.logic_app_id
  body         = jsonencode(local.steps.each)
}
