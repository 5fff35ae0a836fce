apiVersion: v2
name: tenantcache
description: A gRPC cache service for multi-tenant applications
type: application
version: 0.2.0
appVersion: "0.2.0"
