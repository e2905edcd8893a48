# A ticket has the keys of a grant. requesting_agent must be the agent whose contract includes it.
requesting_agent: researcher
id: records
destination: https://api.example.gov/v1/records/
methods: [GET, HEAD]
payload_class: identifier-only
purpose: fetch public reference data for citation
requested_by: research-team
approved_by: security-team
justification: OPS-4821
expires_at: 2035-09-30T00:00:00Z
