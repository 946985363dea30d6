// Denoises one slice of raw float32 HU:  app MODEL HEIGHT WIDTH < noisy.raw > clean.raw
#include <cstdio>
#include <toolkit/toolkit.hpp>
#include <vector>

int main(int argc, char** argv) try {
    if (argc != 4) throw std::runtime_error("Usage: app MODEL HEIGHT WIDTH < in.raw > out.raw");
    const int height = std::stoi(argv[2]), width = std::stoi(argv[3]);
    std::vector<float> hu(size_t(height) * size_t(width));
    if (std::fread(hu.data(), sizeof(float), hu.size(), stdin) != hu.size()) {
        throw std::runtime_error("The input is too short.");
    }

    toolkit::Model model(argv[1]);
    toolkit::Context context(model);
    context.run(hu.data(), hu.data(), {1, 1, height, width});

    return std::fwrite(hu.data(), sizeof(float), hu.size(), stdout) != hu.size();
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
