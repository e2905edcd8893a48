name: agent-enforcer
description: Run a step under an egress contract, and write what it reached to the job summary
inputs:
  policy:
    description: The contract
    required: true
  run:
    description: The step's script, for bash
    required: true
  audit:
    description: Let ungranted traffic pass, and only report it
    default: "false"
  fail-on-denial:
    description: Fail the step if anything was denied
    default: "true"
outputs:
  log:
    description: The path of the step's audit log
    value: ${{ steps.guard.outputs.log }}
runs:
  using: composite
  steps:
    - shell: bash
      run: command -v agent-enforcer || cargo install --locked --path "$GITHUB_ACTION_PATH/../../agent-enforcer"
    - id: guard
      shell: bash
      # Inputs travel in the environment, so that none is read as part of this command.
      env:
        GUARD_POLICY: ${{ inputs.policy }}
        GUARD_RUN: ${{ inputs.run }}
        GUARD_AUDIT: ${{ inputs.audit }}
        GUARD_FAIL_ON_DENIAL: ${{ inputs.fail-on-denial }}
      run: bash "$GITHUB_ACTION_PATH/guard.sh"
