// Failures travel as toolkit::Error inside the library, and as codes across its ABI.
#pragma once

#include <locale>
#include <sstream>
#include <string>

#include "toolkit/toolkit.hpp"

namespace toolkit::host {

template <class... Parts>
std::string text(const Parts&... parts) {
    std::ostringstream out;
    out.imbue(std::locale::classic());
    (out << ... << parts);
    return out.str();
}

template <class... Parts>
[[noreturn]] void fail(toolkit_status status, const Parts&... parts) {
    throw Error(status, text(parts...));
}

}  // namespace toolkit::host
