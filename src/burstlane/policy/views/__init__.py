"""Works out what is shown of the state: queue forecasts, spot reports and gateways' routes."""
