//! The world's servers: HTTP and HTTPS that note every request, and echo on TCP and UDP.

use std::{
    convert::Infallible,
    io::Write,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{
    HeaderMap, Request, Response,
    body::{Body, Frame, Incoming},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use serde_json::json;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, UdpSocket},
    sync::mpsc,
    task::JoinSet,
};

use crate::{
    network::{API, API6, ECHO_PORTS, OTHER, OTHER6, PRIVATE, in_world},
    pki::Pki,
};

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    pub host: String,
    pub uri: String,
    pub version: String,
    pub headers: HeaderMap,
    pub body_bytes: u64,
}

#[derive(Default)]
struct State {
    requests: Vec<Seen>,
    server_names: Vec<String>,
}

type Shared = Arc<Mutex<State>>;

pub struct Origin {
    state: Shared,
    web: Mutex<JoinSet<()>>,
}

impl Origin {
    /// HTTPS on 443, and without HTTP/2 on 8443; HTTP on 80 and 8080.
    pub(crate) fn start(pki: &Arc<Pki>) -> Self {
        let (state, mut web) = (Shared::default(), JoinSet::new());
        for (port, protocols) in [(443, &["h2", "http/1.1"][..]), (8443, &["http/1.1"]), (80, &[]), (8080, &[])] {
            let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
            let mut config = rustls::ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_no_client_auth()
                .with_cert_resolver(pki.clone());
            config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
            web.spawn(accept(listen(port), (!protocols.is_empty()).then(|| Arc::new(config)), state.clone()));
        }
        for port in ECHO_PORTS {
            let listener = listen(port);
            tokio::spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(echo(stream));
                }
            });
        }
        for (address, port) in [API, API6, OTHER, OTHER6, PRIVATE]
            .into_iter()
            .flat_map(|address| ECHO_PORTS.into_iter().chain([443]).map(move |port| (address, port)))
        {
            let socket = in_world(|| std::net::UdpSocket::bind((address, port)).unwrap());
            socket.set_nonblocking(true).unwrap();
            let socket = UdpSocket::from_std(socket).unwrap();
            tokio::spawn(async move {
                let mut buffer = vec![0; 2048];
                while let Ok((len, client)) = socket.recv_from(&mut buffer).await {
                    let _ = socket.send_to(&buffer[..len], client).await;
                }
            });
        }
        Self { state, web: Mutex::new(web) }
    }

    /// Frees the web ports for a real server.
    pub async fn stop(&self) {
        let mut tasks = std::mem::take(&mut *self.web.lock().unwrap());
        tasks.shutdown().await;
    }

    /// Those begun since the last call.
    pub fn requests(&self) -> Vec<Seen> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    /// The names of the ClientHellos that arrived whole since the last call, each once.
    pub fn server_names(&self) -> Vec<String> {
        let mut names = std::mem::take(&mut self.state.lock().unwrap().server_names);
        names.sort();
        names.dedup();
        names
    }
}

fn listen(port: u16) -> TcpListener {
    let socket = in_world(|| tokio::net::TcpSocket::new_v6().unwrap());
    socket.set_reuseaddr(true).and(socket.set_nodelay(true)).unwrap();
    socket.bind(SocketAddr::from(([0; 16], port))).unwrap();
    socket.listen(4096).unwrap()
}

async fn echo(stream: impl AsyncRead + AsyncWrite) {
    let (mut from, mut to) = tokio::io::split(stream);
    let _ = tokio::io::copy(&mut from, &mut to).await;
}

async fn accept(listener: TcpListener, tls: Option<Arc<rustls::ServerConfig>>, state: Shared) {
    while let Ok((stream, _)) = listener.accept().await {
        let (tls, state) = (tls.clone(), state.clone());
        tokio::spawn(async move {
            let Some(config) = tls else { return serve(stream, state).await };
            let start = tokio_rustls::LazyConfigAcceptor::new(Default::default(), stream).await.ok()?;
            state.lock().unwrap().server_names.push(start.client_hello().server_name().unwrap_or_default().into());
            serve(start.into_stream(config).await.ok()?, state).await
        });
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, state: Shared) -> Option<()> {
    let service = hyper::service::service_fn(move |request| respond(request, state.clone()));
    auto::Builder::new(TokioExecutor::new()).serve_connection_with_upgrades(TokioIo::new(stream), service).await.ok()
}

/// The query says how to answer: `status`, `type`, `to` (a Location), `wait` (ms), `bytes`, `hex`, `gzip`,
/// `events` with `gap` (ms), `trailers`, `reset` (an HTTP/2 error code). Otherwise the answer describes the request.
async fn respond(
    mut request: Request<Incoming>,
    state: Shared,
) -> Result<Response<BoxBody<Bytes, Infallible>>, h2::Error> {
    let upgrade = request.headers().contains_key("upgrade").then(|| hyper::upgrade::on(&mut request));
    let (head, mut body) = request.into_parts();
    let host = head
        .uri
        .authority()
        .map(ToString::to_string)
        .or_else(|| Some(head.headers.get("host")?.to_str().ok()?.into()))
        .unwrap_or_default();
    let uri = head.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
    let mut seen = Seen {
        method: head.method.to_string(),
        host,
        uri,
        version: format!("{:?}", head.version),
        headers: head.headers,
        body_bytes: 0,
    };
    let at = {
        let requests = &mut state.lock().unwrap().requests;
        requests.push(seen.clone());
        requests.len() - 1
    };
    let mut trailers = 0;
    while let Some(Ok(frame)) = body.frame().await {
        seen.body_bytes += frame.data_ref().map_or(0, Bytes::len) as u64;
        trailers += frame.trailers_ref().map_or(0, HeaderMap::len);
        state.lock().unwrap().requests.get_mut(at).into_iter().for_each(|noted| noted.body_bytes = seen.body_bytes);
    }
    let query = head.uri.query().unwrap_or_default();
    // `to` takes the rest of the query, so that redirects can nest.
    let (options, location) =
        query.split_once("to=").map_or((query, None), |(options, location)| (options, Some(location)));
    let option = |name: &str| options.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    let number = |name| option(name).map(|text| text.parse::<u64>().unwrap());
    tokio::time::sleep(Duration::from_millis(number("wait").unwrap_or(0))).await;
    if let Some(code) = number("reset") {
        return Err(h2::Reason::from(code as u32).into());
    }
    let mut response =
        Response::builder().status(number("status").unwrap_or(if location.is_some() { 302 } else { 200 }) as u16);
    let kind = option("type").unwrap_or("application/json");
    for (name, value) in [
        ("location", location),
        ("content-type", Some(kind).filter(|&kind| kind != "none")),
        ("x-echo", seen.headers.get("authorization").and_then(|value| value.to_str().ok())),
    ] {
        response = value.into_iter().fold(response, |response, value| response.header(name, value));
    }
    if let Some(upgrade) = upgrade {
        tokio::spawn(async { echo(TokioIo::new(upgrade.await.unwrap())).await });
        return Ok(response
            .status(101)
            .header("upgrade", "websocket")
            .header("connection", "upgrade")
            .body(Full::default().boxed())
            .unwrap());
    }
    if number("events").is_some() || option("trailers").is_some() {
        let (sender, frames) = mpsc::channel(1);
        let (count, gap, has_trailers) = (
            number("events").unwrap_or(1),
            Duration::from_millis(number("gap").unwrap_or(0)),
            option("trailers").is_some(),
        );
        tokio::spawn(async move {
            for _ in 0..count {
                let event = format!("data: {}\n\n", jiff::Timestamp::now().as_nanosecond());
                sender.send(Frame::data(event.into())).await.ok()?;
                tokio::time::sleep(gap).await;
            }
            let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), "0".parse().unwrap())]);
            if has_trailers { sender.send(Frame::trailers(trailers)).await.ok() } else { None }
        });
        return Ok(response.body(Frames(frames).boxed()).unwrap());
    }
    let headers: serde_json::Map<_, _> = seen
        .headers
        .iter()
        .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into()))
        .collect();
    let mut bytes = match (number("bytes"), option("hex")) {
        (Some(count), _) => vec![b'x'; count as usize],
        (_, Some(hex)) => (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect(),
        _ => json!({ "method": seen.method, "host": seen.host, "uri": seen.uri, "version": seen.version, "headers": headers, "body_bytes": seen.body_bytes, "trailers": trailers }).to_string().into(),
    };
    if option("gzip").is_some() {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        bytes = encoder.write_all(&bytes).and_then(|()| encoder.finish()).unwrap();
        response = response.header("content-encoding", "gzip");
    }
    Ok(response.body(Full::from(bytes).boxed()).unwrap())
}

/// http-body-util's `Channel` can lose a frame that is sent just before the sender is dropped.
struct Frames(mpsc::Receiver<Frame<Bytes>>);

impl Body for Frames {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_recv(cx).map(|frame| frame.map(Ok))
    }
}
