//! `run`.

use std::{
    ffi::{OsStr, OsString},
    net::SocketAddr,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};

use super::{Exit, Outcome, denials, output, shared};
use crate::{
    audit::{DEFAULT_LOG, Log, Rotation},
    contract::{Bundle, Contract, Extra, Ticket},
    control::{self, DAEMON_SOCKET, Guarded, Request, Server},
    daemon::{Service, startup},
    gateway::trust,
    guard::{self, Engine, Origin, Runtimes, Spec, Summary},
    kernel::Capacity,
    launch::{self, Caller, Go, Launch, Plan, User},
    resolver::Source,
};

/// How long the end of a run waits for a daemon that is being restarted.
const RESTART_TIME: Duration = Duration::from_secs(5);

const DENIED: i32 = 3;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: the command's; 125 if the guard failed; 126 or 127 if the command cannot start; 3 for --fail-on-denial."
)]
pub struct Args {
    /// The contract; without one, only --allow grants anything
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Grant a destination for this run, in the caller's name
    #[arg(long, value_name = "DEST")]
    allow: Vec<String>,
    /// Names the run in the log [default: the time and a random number]
    #[arg(long, value_name = "ID", value_parser = shared::run_id)]
    run_id: Option<String>,
    /// Where this run's records go [default: /var/log/agent-enforcer/audit.jsonl]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Run as this user, or USER:GROUP [default: the caller; for root, nobody]
    #[arg(long)]
    user: Option<String>,
    /// Let pass, and log as would_deny, what only a grant or a budget would refuse
    #[arg(long)]
    audit: bool,
    /// Exit with 3 if the command succeeded but anything was denied or went unrecorded
    #[arg(long)]
    fail_on_denial: bool,
    /// Let the command use one of the host's unix sockets, such as "$SSH_AUTH_SOCK"
    #[arg(long, value_name = "PATH")]
    share_socket: Vec<PathBuf>,
    /// The upstream name server [default: those of /etc/resolv.conf]
    #[arg(long, value_name = "ADDR", value_parser = shared::resolver)]
    resolver: Option<SocketAddr>,
    /// How many resolved addresses the guard may hold [default: 250000]
    #[arg(long, value_name = "N")]
    max_pins: Option<usize>,
    /// The process that holds the caller's environment while sudo runs
    #[arg(long, hide = true)]
    caller: Option<i32>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// Whoever holds the guard.
enum Backend {
    Daemon,
    Own { service: Arc<Service>, _server: Option<Server> },
}

pub fn main(args: Args) -> Outcome {
    match run(args) {
        Ok(exit) => exit.pass_on(),
        Err(error) => Err(Exit(launch::FAILED as u8, format!("{error:#}")).into()),
    }
}

fn run(args: Args) -> Result<launch::Exit> {
    if !rustix::process::geteuid().is_root() {
        ensure!(args.caller.is_none(), "sudo did not give us root");
        // A faulty contract is better found before the password prompt.
        shared::load(&mut bundle(&args, "")?)?;
        return Err(launch::elevate().into());
    }
    let caller = Caller::detect(args.caller)?;
    let mut bundle = bundle(&args, caller.name())?;
    let (contract, own_log, shared_sockets, roots) =
        caller.with_rights(|| read_inputs(&args, &mut bundle, &caller))??;
    let user = match (&args.user, &caller.user) {
        (Some(user), _) => User::find(user)?,
        (None, Some(user)) => user.clone(),
        (None, None) => {
            output::notice("running the command as nobody; --user chooses another user");
            User::find("nobody")?
        }
    };
    let hide: Vec<_> = contract
        .secret_files()
        .map(Path::to_owned)
        .chain(
            args.log
                .iter()
                .filter(|log| !log.starts_with("/dev") && !log.starts_with("/proc"))
                .flat_map(std::path::absolute),
        )
        .collect();
    let protect: Vec<_> = bundle
        .paths()
        .filter(|path| {
            !path.starts_with("/dev") && !path.starts_with("/proc") && !hide.iter().any(|hidden| hidden == path)
        })
        .map(Path::to_owned)
        .chain(bundle.pattern_dirs().map(Path::to_owned))
        .collect();
    let unix_sockets = Some(shared_sockets.iter().map(|(_, socket)| socket.clone()).collect());
    let program = Some(program_name(&args));
    let mut launch = Launch::prepare(Plan { command: args.command, user, caller, shared_sockets, roots })?;

    output::start_tracing(tracing::Level::WARN);
    let spec = Spec {
        cgroup: launch.cgroup().name().into(),
        run_id: args.run_id.unwrap_or_else(guard::new_run_id),
        bundle,
        origin: Origin::Run,
        log: own_log.as_ref().map(Log::handle),
        resolver: Source::host(args.resolver),
        network_of: Some(std::process::id()),
        unix_sockets,
        max_pins: args.max_pins,
        program,
        detail: None,
    };
    let own_log = own_log.map(Arc::new);
    let (backend, guarded) = Backend::raise(spec, contract, own_log.clone())?;
    let Guarded { id, run_id, certificate, has_lsm, .. } = guarded;
    let go = Go {
        run_id: run_id.clone(),
        certificate,
        has_lsm,
        protect: [protect, guarded.protect].concat(),
        hide: [hide, guarded.hide].concat(),
    };
    let exit = launch.run(&go);
    let summary = backend.end(id, exit.as_ref().map_or(launch::FAILED, |exit| exit.status()));
    drop((launch, backend, own_log));

    let exit = exit?;
    let is_clean = match summary {
        Ok(summary) => denials::summarize(&run_id, &summary),
        Err(error) => {
            output::notice(format_args!("{error:#}; the run's last records are written when the daemon is back"));
            false
        }
    };
    Ok(if args.fail_on_denial && !is_clean && exit == launch::Exit::Code(0) {
        launch::Exit::Code(DENIED)
    } else {
        exit
    })
}

fn program_name(args: &Args) -> String {
    let name = Path::new(&args.command[0]).file_name().unwrap_or(OsStr::new("command")).to_string_lossy();
    name.chars().filter(|c| !c.is_control()).take(64).collect()
}

fn bundle(args: &Args, caller: &str) -> Result<Bundle> {
    let mut bundle = args.policy.as_ref().map(std::path::absolute).transpose()?.map(Bundle::file).unwrap_or_default();
    let extra = |destination: &String| {
        let (requested_by, justification) = (Some(caller.into()), Some("--allow on the command line".into()));
        Extra {
            destination: destination.clone(),
            ticket: Ticket { id: destination.trim().into(), requested_by, justification, ..Ticket::default() },
        }
    };
    (bundle.default_agent, bundle.extra) = (Some(program_name(args)), args.allow.iter().map(extra).collect());
    (bundle.audit, bundle.with_secrets) = (args.audit, true);
    Ok(bundle)
}

type Inputs = (Contract, Option<Log>, Vec<(PathBuf, PathBuf)>, Vec<rustls::pki_types::CertificateDer<'static>>);

/// Every file that the caller names. This runs with the caller's rights.
fn read_inputs(args: &Args, bundle: &mut Bundle, caller: &Caller) -> Result<Inputs> {
    let contract = shared::load(bundle)?;
    let share = |path: &PathBuf| -> Result<_> {
        let socket = path.canonicalize()?;
        ensure!(socket.metadata()?.file_type().is_socket(), "it is not a socket");
        ensure!(!socket.starts_with(control::RUN_DIR), "no workload may reach a control socket");
        let named = std::path::absolute(path)?;
        let place = named
            .parent()
            .map(Path::canonicalize)
            .transpose()?
            .unwrap_or_default()
            .join(named.file_name().unwrap_or_default());
        Ok([(place, socket.clone()), (socket.clone(), socket)])
    };
    let mut sockets = args
        .share_socket
        .iter()
        .map(|path| share(path).with_context(|| format!("cannot share {path:?}")))
        .collect::<Result<Vec<_>>>()?
        .concat();
    sockets.sort();
    sockets.dedup();
    let variable = |name: &str| caller.environment.get(OsStr::new(name)).map(Path::new);
    trust::load_host_roots(variable("SSL_CERT_FILE"), variable("SSL_CERT_DIR"));
    let mut roots = Vec::new();
    if contract.needs_gateway() {
        let files = trust::VARIABLES.iter().filter_map(|name| crate::contract::read_text(variable(name)?).ok());
        roots.extend(
            trust::host_roots()
                .iter()
                .cloned()
                .chain(files.flat_map(|pem| trust::certificates(pem.as_bytes()).collect::<Vec<_>>())),
        );
    }
    Ok((contract, args.log.as_deref().map(|path| Log::open(path, None)).transpose()?, sockets, roots))
}

impl Backend {
    fn raise(spec: Spec, contract: Contract, own_log: Option<Arc<Log>>) -> Result<(Self, Guarded)> {
        if Path::new(DAEMON_SOCKET).exists() {
            match control::call(DAEMON_SOCKET.as_ref(), &Request::Run(Box::new(spec.clone()))) {
                Err(control::Error::NotRunning) => {}
                guarded => return Ok((Self::Daemon, guarded?)),
            }
        }
        startup::raise_file_limit();
        let log = own_log.map_or_else(|| Log::open(DEFAULT_LOG.as_ref(), Some(Rotation::DEFAULT)).map(Arc::new), Ok)?;
        // They end with the process, which spares the wait for their threads.
        let runtimes = std::mem::ManuallyDrop::new(Runtimes::start()?);
        let options = guard::Options {
            capacity: Capacity::ONE_RUN,
            log,
            persistence: None,
            max_pins: guard::DEFAULT_MAX_PINS,
            observer: None,
        };
        let engine = Engine::start(options, runtimes.workers())?;
        let _held = engine.share_contract(&spec.bundle, contract);
        let service = Service::for_one_run(engine).map_err(|error| anyhow!(error))?;
        let guarded = service.run(spec).map_err(|error| anyhow!(error))?;
        let handler = service.clone();
        let server = Server::start(&control::own_run_socket(), move |request| handler.handle(request));
        let _server = server
            .inspect_err(|error| output::notice(format_args!("`grant` and `revoke` cannot reach this run: {error}")))
            .ok();
        Ok((Self::Own { service, _server }, guarded))
    }

    fn end(&self, id: agent_enforcer_common::GuardId, status: i32) -> Result<Summary> {
        let request = Request::End { id, status };
        if let Self::Own { service, .. } = self {
            return Ok(serde_json::from_value(service.handle(request).map_err(|error| anyhow!(error))?)?);
        }
        let deadline = Instant::now() + RESTART_TIME;
        loop {
            match control::call(DAEMON_SOCKET.as_ref(), &request) {
                Err(control::Error::NotRunning | control::Error::Broken(_)) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(50))
                }
                summary => return Ok(summary?),
            }
        }
    }
}
