tcp:
  routers:
    kubernetes:
      rule: HostSNI(`*`)
      service: kubernetes
      tls:
        passthrough: true
  services:
    kubernetes:
      loadBalancer:
        servers:
          - address: {{.Backend}}
