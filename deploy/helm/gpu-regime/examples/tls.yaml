# HTTPS with client certificates. Both Secrets are in the release's namespace, in cert-manager's
# layout. Prometheus connects to pod addresses, so serverName must be a name in the certificate.
tls:
  secretName: gpu-regime-tls
  clientAuth: true
monitor:
  tlsConfig:
    serverName: gpu-regime
    ca:
      secret: {name: gpu-regime-scraper, key: ca.crt}
    cert:
      secret: {name: gpu-regime-scraper, key: tls.crt}
    keySecret: {name: gpu-regime-scraper, key: tls.key}
