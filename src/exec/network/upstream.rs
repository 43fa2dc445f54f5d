//! The upstream proxy: the one that this process's own `http_proxy` and related variables name.

use std::env::VarError;
use std::io;

use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::hosts::{Host, HostAndPort};

/// Reads the proxy variables. Fails if they name a proxy that cannot be used. `Matcher::from_env`
/// would ignore such a proxy, and connections would bypass it.
pub(super) fn from_env() -> io::Result<Matcher> {
    // Ignore `HTTP_PROXY` under CGI, where a client can set it through a request's `Proxy` header.
    let http =
        if std::env::var_os("REQUEST_METHOD").is_some() { "http_proxy" } else { "HTTP_PROXY" };
    let proxy = |names: [&'static str; 2]| {
        let Some((name, value)) = first_set(names.into_iter().chain(["ALL_PROXY", "all_proxy"]))
        else {
            return Ok(String::new());
        };
        let url = value.map_err(|_| "it is not UTF-8".into()).and_then(|value| normalize(&value));
        url.map_err(|why| {
            io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("cannot use the proxy in {name}: {why}"),
            )
        })
    };
    let exceptions = first_set(["NO_PROXY", "no_proxy"]).and_then(|(_, value)| value.ok());
    let builder = Matcher::builder().no(exceptions.unwrap_or_default());
    Ok(builder
        .http(proxy([http, "http_proxy"])?)
        .https(proxy(["HTTPS_PROXY", "https_proxy"])?)
        .build())
}

/// The first of the variables that is set and not blank.
fn first_set(
    names: impl IntoIterator<Item = &'static str>,
) -> Option<(&'static str, Result<String, VarError>)> {
    let mut values = names.into_iter().map(|name| (name, std::env::var(name)));
    values.find(|(_, value)| {
        value.as_ref().map_or_else(|it| *it != VarError::NotPresent, |it| !it.trim().is_empty())
    })
}

/// Rewrites a proxy setting as a valid URL. People write credentials unescaped, as in
/// `CORP\user:p^ss@host`.
///
/// An error quotes only the scheme, since any other part of a malformed URL may be the password.
fn normalize(text: &str) -> Result<String, String> {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'%').remove(b':');
    let text = text.trim();
    let is_scheme = |word: &str| word.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let (scheme, rest) =
        text.split_once("://").filter(|it| is_scheme(it.0)).unwrap_or(("http", text));
    if !scheme.eq_ignore_ascii_case("http") {
        return Err(format!("it is a {scheme}:// proxy, and only http:// is supported"));
    }
    let (credentials, address) = match rest.rsplit_once('@') {
        Some((credentials, address)) => {
            (format!("{}@", utf8_percent_encode(credentials, ESCAPED)), address)
        }
        None => (String::new(), rest),
    };
    let uri = format!("http://{address}").parse().ok();
    let address = uri.as_ref().and_then(destination_of).ok_or("expected http://HOST:PORT")?;
    Ok(format!("http://{credentials}{address}"))
}

/// The host and port of an `http://` URL. `None` if either is malformed.
pub(super) fn destination_of(uri: &Uri) -> Option<HostAndPort> {
    // `Uri::port_u16` returns `None` both for an absent port and for one that is out of range. Only
    // an absent port defaults to 80.
    let authority = uri.authority()?.as_str();
    let has_no_port = authority.strip_suffix(':').unwrap_or(authority).ends_with(uri.host()?);
    let port = uri.port_u16().or(has_no_port.then_some(80))?;
    Some(HostAndPort { host: Host::parse(uri.host()?)?, port })
}

pub(super) fn address_of(upstream: &Intercept) -> io::Result<HostAndPort> {
    destination_of(upstream.uri()).ok_or_else(|| io::ErrorKind::InvalidInput.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_used_as_people_write_it() {
        let table = [
            ("proxy.test:8080", "proxy.test:8080", None),
            (" HTTP://proxy.test/\n", "proxy.test:80", None),
            (r"http://CORP\user:pw@[::1]:3128", "[::1]:3128", Some("Q09SUFx1c2VyOnB3")),
            ("http://u:p^@/#?@proxy.test:1", "proxy.test:1", Some("dTpwXkAvIz8=")),
            ("u:p%40 %@proxy.test:1", "proxy.test:1", Some("dTpwQCAl")),
        ];
        for (text, address, credentials) in table {
            let matcher = Matcher::builder().http(normalize(text).unwrap()).build();
            let proxy = matcher.intercept(&Uri::from_static("http://any.invalid")).unwrap();
            assert_eq!(address_of(&proxy).unwrap().to_string(), address);
            let header = proxy.basic_auth().map(|value| &value.to_str().unwrap()["Basic ".len()..]);
            assert_eq!(header, credentials, "{text}");
        }
    }

    #[test]
    fn an_unusable_proxy_is_an_error_without_its_password() {
        let table = [
            ("socks://u:secret@proxy.test", "socks://"),
            ("https://u:secret@proxy.test", "https://"),
            ("http://u:secret", "HOST:PORT"),
            ("http://u:secret@proxy.test:99999", "HOST:PORT"),
            ("u:secret://@", "HOST:PORT"),
        ];
        for (text, cause) in table {
            let why = normalize(text).unwrap_err();
            assert!(why.contains(cause) && !why.contains("secret"), "{why}");
        }
    }
}
