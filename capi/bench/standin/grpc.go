package standin

import (
	"encoding/binary"
	"io"
	"net/http"
	"strconv"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
)

// This file has as much of gRPC as a unary call needs. grpc.Server.ServeHTTP sends
// the same frames, but starts several goroutines for each call.

const (
	// prefixSize covers a message's flag for compression, and its length.
	prefixSize = 5
	maxRequest = 1 << 20
)

// unary serves a call. answer reports false for a request that it cannot serve.
func unary[T any, Request interface {
	*T
	protoadapt.MessageV1
}, Reply protoadapt.MessageV1](w http.ResponseWriter, r *http.Request, answer func(Request) (Reply, bool)) {
	request := Request(new(T))
	body, err := io.ReadAll(io.LimitReader(r.Body, maxRequest))
	if err != nil || len(body) < prefixSize || proto.Unmarshal(body[prefixSize:], protoadapt.MessageV2Of(request)) != nil {
		fail(w, codes.InvalidArgument, "the request cannot be decoded")
		return
	}
	reply, ok := answer(request)
	if !ok {
		unimplemented(w, r)
		return
	}
	body, err = proto.MarshalOptions{}.MarshalAppend(make([]byte, prefixSize, 256), protoadapt.MessageV2Of(reply))
	if err != nil {
		fail(w, codes.Internal, "the reply cannot be encoded")
		return
	}
	binary.BigEndian.PutUint32(body[1:], uint32(len(body)-prefixSize))
	setGRPCHeaders(w.Header())
	_, _ = w.Write(body) // A failed write means that the client has left.
	_ = http.NewResponseController(w).Flush()
	w.Header().Set("Grpc-Status", strconv.Itoa(int(codes.OK)))
}

func setGRPCHeaders(header http.Header) {
	header["Date"] = nil // The server would add one.
	header["Trailer"] = []string{"Grpc-Status", "Grpc-Message", "Grpc-Status-Details-Bin"}
	header.Set("Content-Type", "application/grpc")
}

func unimplemented(w http.ResponseWriter, r *http.Request) {
	fail(w, codes.Unimplemented, "a stand-in cannot serve this call of "+r.URL.Path)
}

func fail(w http.ResponseWriter, code codes.Code, message string) {
	setGRPCHeaders(w.Header())
	_ = http.NewResponseController(w).Flush()
	w.Header().Set("Grpc-Status", strconv.Itoa(int(code)))
	w.Header().Set("Grpc-Message", message)
}
