#include "artifact.hpp"

#include <openssl/sha.h>

#include <algorithm>
#include <fstream>

#include "fail.hpp"

namespace toolkit::host {
namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kMostModelBytes = uintmax_t{1} << 31, kMostSidecarBytes = 1 << 24;
// Field numbers in ONNX's ModelProto and StringStringEntryProto.
constexpr uint64_t kGraph = 7, kMetadata = 14, kKey = 1, kValue = 2;

std::string read_file(const fs::path& path, uintmax_t most, const char* step) {
    std::error_code error;
    const uintmax_t size = fs::file_size(path, error);
    if (error) {
        fail(TOOLKIT_BAD_MODEL, "Cannot read ", path.string(), ": ", error.message(), ".\n", step);
    }
    if (size >= most) {
        fail(TOOLKIT_BAD_MODEL, path.string(), " has ", size, " bytes, and the limit is ", most,
             ".\n", step);
    }
    std::string content(size, '\0');
    if (!std::ifstream(path, std::ios::binary).read(content.data(), std::streamsize(size))) {
        fail(TOOLKIT_BAD_MODEL, "Cannot read ", path.string(), ".\nCheck its permissions.");
    }
    return content;
}

std::string sha256(std::string_view content) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    if (!SHA256(reinterpret_cast<const unsigned char*>(content.data()), content.size(), digest)) {
        fail(TOOLKIT_FAILED, "OpenSSL cannot compute SHA-256.\nCheck its configuration.");
    }
    std::string hex;
    for (const unsigned char byte : digest) {
        hex += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    }
    return hex;
}

struct Corrupt {};

uint64_t take_varint(std::string_view& rest) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && !rest.empty(); shift += 7) {
        const auto byte = static_cast<unsigned char>(rest.front());
        rest.remove_prefix(1);
        value |= uint64_t{byte & 127u} << shift;
        if (byte < 128) return value;
    }
    throw Corrupt{};
}

// The bytes of each occurrence of a field. The hash is over the graph as stored, which no runtime
// gives out, and these two messages hold only integers and byte strings.
std::vector<std::string_view> fields(std::string_view message, uint64_t number) {
    std::vector<std::string_view> found;
    while (!message.empty()) {
        const uint64_t tag = take_varint(message), value = take_varint(message);
        if (tag % 8 == 0) continue;
        if (tag % 8 != 2 || value > message.size()) throw Corrupt{};
        if (tag / 8 == number) found.push_back(message.substr(0, value));
        message.remove_prefix(value);
    }
    return found;
}

std::string_view only(const std::vector<std::string_view>& found) {
    if (found.size() != 1) throw Corrupt{};
    return found.front();
}

Spec onnx_spec(std::string_view content, const fs::path& path) try {
    const char* again = "Export it again from its checkpoint: toolkit export MODEL -o FILE.onnx";
    const std::string_view graph = only(fields(content, kGraph));
    for (const std::string_view entry : fields(content, kMetadata)) {
        if (only(fields(entry, kKey)) != "toolkit.spec") continue;
        Spec spec =
            parse_spec(only(fields(entry, kValue)), path.string(), path.filename().string());
        if (spec.engine || spec.sha256 != sha256(graph)) {
            fail(TOOLKIT_BAD_MODEL, path.string(),
                 " has been changed or damaged since it was verified.\n", again);
        }
        return spec;
    }
    fail(TOOLKIT_BAD_MODEL, path.string(), " holds no toolkit Spec, so its units are unknown.\n",
         again);
} catch (const Corrupt&) {
    fail(TOOLKIT_BAD_MODEL, path.string(),
         " is corrupt, or not an ONNX file.\nCopy or export it again.");
}

Spec engine_spec(std::string_view plan, const fs::path& path) {
    const char* step = "Copy the engine and its .json file together, or build it again.";
    const fs::path sidecar = fs::path(path) += ".json";
    Spec spec = parse_spec(read_file(sidecar, kMostSidecarBytes, step), sidecar.string(),
                           path.filename().string());
    if (!spec.engine) fail(TOOLKIT_BAD_MODEL, sidecar.string(), " describes no engine.\n", step);
    if (const std::string found = sha256(plan); found != spec.sha256) {
        fail(TOOLKIT_BAD_MODEL, path.string(), " does not match the hash in ",
             sidecar.filename().string(), ": its SHA-256 is ", found, ", not ", spec.sha256,
             ".\nCopy the two files together. ", rebuild_step(spec));
    }
    return spec;
}

}  // namespace

Artifact read_artifact(const fs::path& path) {
    std::string suffix = path.extension().string();
    std::transform(suffix.begin(), suffix.end(), suffix.begin(),
                   [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
    if (suffix != ".onnx" && suffix != ".engine") {
        fail(TOOLKIT_BAD_MODEL, path.string(),
             " is not an .onnx or .engine file.\nMake one: toolkit export MODEL -o FILE.onnx");
    }
    std::string content = read_file(path, kMostModelBytes, "Check the path.");
    Spec spec = suffix == ".onnx" ? onnx_spec(content, path) : engine_spec(content, path);
    return {std::move(spec), std::move(content)};
}

}  // namespace toolkit::host
