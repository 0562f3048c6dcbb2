//! The response body.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

pin_project! {
    /// The inner service's body, or that of a refusal. The default is empty.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = KindRef]
    #[derive(Debug)]
    enum Kind<B> {
        Inner { #[pin] body: B },
        Reply { unsent: Bytes },
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn inner(body: B) -> Self {
        Self { kind: Kind::Inner { body } }
    }

    pub(super) fn reply(unsent: Bytes) -> Self {
        Self { kind: Kind::Reply { unsent } }
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::reply(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.project().kind.project() {
            KindRef::Inner { body } => body.poll_frame(context),
            KindRef::Reply { unsent } if unsent.is_empty() => Poll::Ready(None),
            KindRef::Reply { unsent } => Poll::Ready(Some(Ok(Frame::data(std::mem::take(unsent))))),
        }
    }

    /// HTTP/2 ends the stream on the headers if this holds, which makes a gRPC reply trailers-only.
    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body } => body.is_end_stream(),
            Kind::Reply { unsent } => unsent.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body } => body.size_hint(),
            Kind::Reply { unsent } => SizeHint::with_exact(unsent.len() as u64),
        }
    }
}
