use hickory_proto::rr::rdata::{A, SRV};
use tokio::net::TcpListener;

use super::super::tests::{list, provider};
use super::*;

fn name(text: &str) -> Name {
    Name::from_ascii(text).unwrap()
}

fn answer(question: &[u8], is_udp: bool) -> Vec<u8> {
    let mut reply = Message::from_vec(question).unwrap().into_response();
    let asked = reply.queries[0].name.clone();
    let a = |owner: &Name, last| Record::from_rdata(owner.clone(), 0, RData::A(A::new(192, 0, 2, last)));
    let srv = |port, target| Record::from_rdata(asked.clone(), 0, RData::SRV(SRV::new(0, 0, port, name(target))));
    reply.metadata.authoritative = true;
    match &*asked.to_ascii() {
        "many.test." => {
            reply.metadata.truncation = is_udp;
            reply.answers = (1..=if is_udp { 10 } else { 200 }).map(|last| a(&asked, last)).collect();
        }
        "_kubelet._tcp.test." => {
            reply.answers = vec![srv(7, "One.test."), srv(0, "two.test."), srv(0, ".")];
            reply.additionals = vec![a(&name("one.test."), 1)];
        }
        "two.test." => reply.answers = vec![a(&asked, 3), a(&asked, 2)],
        "failing.test." => reply.metadata.response_code = ResponseCode::ServFail,
        "referred.test." => reply.metadata.authoritative = false,
        "mistaken.test." => reply.metadata.id = !reply.id,
        _ => reply.metadata.response_code = ResponseCode::NXDomain,
    }
    reply.to_vec().unwrap()
}

/// A server on loopback that gives these answers, over UDP and TCP.
async fn serve(answer: fn(&[u8], bool) -> Vec<u8>) -> SocketAddr {
    let (tcp, udp) = loop {
        let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
        if let Ok(udp) = UdpSocket::bind(tcp.local_addr().unwrap()).await {
            break (tcp, udp);
        }
    };
    let address = tcp.local_addr().unwrap();
    tokio::spawn(async move {
        let mut datagram = [0; 512];
        while let Ok((length, client)) = udp.recv_from(&mut datagram).await {
            udp.send_to(&answer(&datagram[..length], true), client).await.unwrap();
        }
    });
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = tcp.accept().await {
            let mut question = vec![0; stream.read_u16().await.unwrap().into()];
            stream.read_exact(&mut question).await.unwrap();
            let reply = answer(&question, false);
            stream.write_u16(reply.len().try_into().unwrap()).await.unwrap();
            stream.write_all(&reply).await.unwrap();
        }
    });
    address
}

#[tokio::test]
async fn a_long_list_comes_whole_from_the_first_server_that_makes_sense() {
    let (broken, server) = (serve(|_, _| b"junk".into()).await, serve(answer).await);
    let machines = list("dns", &format!("{{a: many.test, servers: ['{broken}', '{server}']}}")).await.unwrap();
    assert_eq!(machines.len(), 200);
    assert_eq!(machines[0], Machine { id: Some("192.0.2.1".into()), ..Machine::at("192.0.2.1") });
}

#[tokio::test]
async fn srv_records_give_names_and_ports_through_the_servers_of_a_resolv_conf() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("search test\n#nameserver junk\nnameserver\t{} # ours\n", serve(answer).await))
        .unwrap();
    let settings = format!("srv: _kubelet._tcp.test\nresolvConf: {}\n", file.path().display());
    let (dns, _folder) = provider("dns", &settings).unwrap();
    let id = |host: &str| Some(host.to_owned());
    let one =
        Machine { name: "one.test".into(), id: id("one.test"), kubelet_port: Some(7), ..Machine::at("192.0.2.1") };
    assert_eq!(dns.list().await.unwrap(), [one, Machine { id: id("two.test"), ..Machine::at("two.test") }]);
    assert_eq!(format!("{:?}", dns.resolve("two.test").await.unwrap()), "[192.0.2.2, 192.0.2.3]");

    let short = list("dns", &(settings + "shortNames: true")).await.unwrap();
    assert_eq!((&*short[1].name, short[1].host.as_deref()), ("two", Some("two.test")));
    assert_eq!(server("::1").unwrap().to_string(), "[::1]:53");
}

#[tokio::test]
async fn only_a_server_that_knows_gives_an_empty_list() {
    let server = serve(answer).await;
    let ask = async |name: &str| list("dns", &format!("{{a: {name}.test, servers: ['{server}']}}")).await;
    assert_eq!(ask("absent").await, Ok(Vec::new()));
    for (name, why) in [("failing", "Server Failure"), ("referred", "does not know"), ("mistaken", "another question")]
    {
        let error = ask(name).await.unwrap_err();
        assert!(error.contains(why), "{error}");
    }
}
