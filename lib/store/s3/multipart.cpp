#include "store/s3/multipart.hpp"

#include "base/failure.hpp"
#include "store/commits.hpp"

#include <algorithm>

namespace dscheckpoint::store::s3 {

Multipart::~Multipart() {
  tidying(bucket_.context(), [&] {
    if (!id_.empty()) bucket_.abort_upload(id_, key_, {Patience::Kind::clearing});
    if (has_note_) bucket_.remove(note_key_, {Patience::Kind::clearing});
  });
}

// A note is the upload's ID. If the note is not named after the upload's key, a second line holds
// that key's name in the note's folder.
void Multipart::begin(Source source, Patience patience) {
  Request request{.operation = "CreateMultipartUpload",
                  .method = "POST",
                  .key = key_,
                  .query = {{"uploads", ""}},
                  .result = "InitiateMultipartUploadResult"};
  if (source == Source::process) {
    // An upload declares its checksum at the start. Puts of a note without an ID find out which.
    while ((check_ = bucket_.knowledge().upload_check) < UploadCheck::compare) {
      has_note_ = true;
      bucket_.put(note_key_, bytes_of("\n"), std::nullopt, patience);
    }
    if (check_ == UploadCheck::crc32) request.headers["x-amz-checksum-algorithm"] = "CRC32";
  }
  Reply reply = bucket_.send(request, patience);
  id_ = reply.xml.of("UploadId");
  if (id_.empty()) bucket_.reject(request, reply, "the reply lacks the upload's ID");
  const std::string name = key_.substr(note_key_.rfind('/') + 1);
  const bool is_named_after_key = note_key_.substr(0, note_key_.rfind('.')) == key_;
  has_note_ = true;
  bucket_.put(note_key_, bytes_of(is_named_after_key ? id_ : id_ + '\n' + name), std::nullopt,
              patience);
}

void S3Bucket::abort_upload(const std::string& note, const std::string& key, Patience patience) {
  const std::size_t end = note.find('\n');
  if (end == 0) return;
  send({.operation = "AbortMultipartUpload",
        .method = "DELETE",
        .key = end == note.npos ? key : key.substr(0, key.rfind('/') + 1) + note.substr(end + 1),
        .query = {{"uploadId", note.substr(0, end)}},
        .answers = {404}},
       patience);
}

Request Multipart::request_for_part(const char* operation, std::size_t number) const {
  return {.operation = operation,
          .method = "PUT",
          .key = key_,
          .query = {{"partNumber", std::to_string(number)}, {"uploadId", id_}}};
}

Part Multipart::put_part(std::size_t number, std::uint64_t offset, std::span<const std::byte> bytes,
                         Patience patience) const {
  Request request = request_for_part("UploadPart", number);
  request.body = bytes;
  request.headers = checksum_header(check_, bytes);
  Part part{number, bucket_.send(request, patience).header("etag")};
  if (check_ == UploadCheck::crc32) part.crc32 = request.headers.begin()->second;
  if (check_ == UploadCheck::compare && !bucket::is_md5_of(part.etag, bytes)) {
    part.unchecked.emplace(offset, bytes);
  }
  return part;
}

std::optional<Part> Multipart::copy_part(std::size_t number, Headers source,
                                         Patience patience) const {
  Request request = request_for_part("UploadPartCopy", number);
  request.headers = std::move(source);
  request.result = "CopyPartResult";
  request.answers = {501};
  const Reply reply = bucket_.send(request, patience);
  if (reply.status == 501) return std::nullopt;
  return Part{number, reply.xml.of("ETag")};
}

void Multipart::complete(const std::vector<Part>& parts, std::uint64_t size_bytes,
                         Patience patience) {
  std::string body = R"(<CompleteMultipartUpload xmlns="http://s3.amazonaws.com/doc/2006-03-01/">)";
  std::vector<bucket::UncheckedRange> unchecked;
  for (const Part& part : parts) {
    if (part.unchecked) unchecked.push_back(*part.unchecked);
    body += text("<Part><PartNumber>{}</PartNumber><ETag>{}</ETag>{}</Part>", part.number,
                 escape_xml(part.etag),
                 part.crc32.empty() ? "" : text("<ChecksumCRC32>{}</ChecksumCRC32>", part.crc32));
  }
  body += "</CompleteMultipartUpload>";
  const Request request{.operation = "CompleteMultipartUpload",
                        .method = "POST",
                        .key = key_,
                        .query = {{"uploadId", id_}},
                        .body = bytes_of(body),
                        .result = "CompleteMultipartUploadResult",
                        .answers = {404}};
  const Reply reply = bucket_.send(request, patience);
  // The upload is gone if an attempt whose reply was lost has completed it. libcurl repeats a
  // request by itself on a reused connection, so that can hold for what seems to be the first one.
  if (reply.status == 404 &&
      bucket_.head(key_, 1, patience).value_or(Head{}).size_bytes != size_bytes) {
    bucket_.reject(request, reply);
  }
  id_.clear();
  bucket::read_back(bucket_, key_, unchecked, patience);
  has_note_ = false;
  tidying(bucket_.context(), [&] { bucket_.remove(note_key_, {Patience::Kind::steady}); });
}

} // namespace dscheckpoint::store::s3
