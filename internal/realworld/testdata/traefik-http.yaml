http:
  routers:
    kubernetes:
      rule: PathPrefix(`/`)
      service: kubernetes
      tls: {}
  services:
    kubernetes:
      loadBalancer:
        serversTransport: kubernetes
        servers:
          - url: https://{{.Backend}}
  serversTransports:
    kubernetes:
      rootCAs:
        - {{.BackendCA}}
tls:
  stores:
    default:
      defaultCertificate:
        certFile: {{.Cert}}
        keyFile: {{.Key}}
