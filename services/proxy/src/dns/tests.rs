use hickory_proto::rr::rdata::A;
use hickory_proto::rr::{Name, RData, Record, RecordType};
use tempfile::NamedTempFile;

use super::*;

/// A server whose resolv.conf names a closed port and then `upstream`, which is a socket on 127.0.0.1.
fn server(upstream: &UdpSocket) -> (Arc<Server>, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, "nameserver 127.0.0.2\nnameserver 127.0.0.1\n").unwrap();
    let own = SocketAddr::new([127, 0, 0, 3].into(), upstream.local_addr().unwrap().port());
    let catalog = watch::channel(zone::tests::catalog()).1;
    (Server::new(catalog, "10.244.0.0/16".parse().unwrap(), file.path().into(), own), file)
}

fn question(name: &str) -> Vec<u8> {
    let mut message = Message::new(7, MessageType::Query, OpCode::Query);
    message.add_query(Query::query(Name::from_ascii(name).unwrap(), RecordType::A)).to_vec().unwrap()
}

async fn ask(server: &Server, name: &str, transport: Transport) -> Message {
    Message::from_vec(&server.reply(&question(name), transport).await.unwrap()).unwrap()
}

async fn loopback() -> UdpSocket {
    UdpSocket::bind("127.0.0.1:0").await.unwrap()
}

#[tokio::test]
async fn a_long_answer_is_cut_over_udp_and_whole_over_tcp() {
    let ((server, _file), name) = (server(&loopback().await), "many.shop.svc.cluster.local.");
    let cut = server.reply(&question(name), Transport::Udp).await.unwrap();
    assert!(cut.len() <= 512);
    let cut = Message::from_vec(&cut).unwrap();
    assert!(cut.truncation && cut.answers.len() > 20);

    let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut stream = TcpStream::connect(tcp.local_addr().unwrap()).await.unwrap();
    tokio::spawn(server.serve((loopback().await, tcp)));
    for _ in 0..2 {
        write_frame(&mut stream, &question(name)).await.unwrap();
        let whole = Message::from_vec(&read_frame(&mut stream).await.unwrap()).unwrap();
        assert_eq!((whole.id, whole.truncation, whole.answers.len()), (7, false, 200));
    }
}

#[tokio::test]
async fn outside_names_and_aliases_go_to_the_first_server_that_truly_replies() {
    let upstream = loopback().await;
    let (server, _file) = server(&upstream);
    let serving = tokio::spawn(async move {
        let mut buffer = [0; 512];
        while let Ok((length, client)) = upstream.recv_from(&mut buffer).await {
            let mut reply = Message::from_vec(&buffer[..length]).unwrap().into_response();
            let stray = Message::error_msg(reply.id.wrapping_add(1), OpCode::Query, ResponseCode::NXDomain);
            reply.add_answer(Record::from_rdata(reply.queries[0].name.clone(), 60, RData::A(A::new(192, 0, 2, 7))));
            for message in [stray, reply] {
                upstream.send_to(&message.to_vec().unwrap(), client).await.unwrap();
            }
        }
    });
    let data = |reply: Message| reply.answers.iter().map(|record| record.data.to_string()).collect::<Vec<_>>();
    assert_eq!(data(ask(&server, "a.example.", Transport::Udp).await), ["192.0.2.7"]);
    assert_eq!(data(ask(&server, "out.shop.svc.cluster.local.", Transport::Udp).await), ["a.example.", "192.0.2.7"]);
    let absent = ask(&server, "a.example.svc.cluster.local.", Transport::Udp).await;
    assert_eq!((absent.response_code, absent.authorities.len()), (ResponseCode::NXDomain, 1));

    serving.abort();
    assert!(serving.await.is_err());
    assert_eq!(ask(&server, "a.example.", Transport::Udp).await.response_code, ResponseCode::ServFail);
}

#[tokio::test]
async fn a_cut_question_is_a_format_error_and_a_reply_is_never_answered() {
    let ((server, _file), whole) = (server(&loopback().await), question("web.shop.svc.cluster.local."));
    for length in 0..whole.len() {
        let reply = server.reply(&whole[..length], Transport::Udp).await;
        let code = reply.map(|reply| Message::from_vec(&reply).unwrap().response_code);
        assert_eq!(code, (length >= 12).then_some(ResponseCode::FormErr));
    }
    let reply = server.reply(&whole, Transport::Udp).await.unwrap();
    assert_eq!(server.reply(&reply, Transport::Udp).await, None);
    assert_eq!(server.reply(&reply[..20], Transport::Udp).await, None);
}
