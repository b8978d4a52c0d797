//go:build linux

package main

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
)

// The chart is two panels side by side. Sizes are in pixels.
const (
	panelWidth, panelHeight = 460, 340
	plotLeft, plotRight     = 60, panelWidth - 24
	plotTop, plotBottom     = 60, panelHeight - 48
)

// The lines differ in their dashes as well as their colours, and the colours suit colour-blind readers.
var lines = []struct{ transport, label, colour, dashes string }{
	{"roce", "roce", "#0072b2", "none"},
	{"tcp", "TCP", "#d55e00", "7 3"},
	{"quic", "QUIC (encrypts)", "#009e73", "2 3"},
}

func writeChart(path string, got results) error {
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="12" fill="#222">`+"\n", 2*panelWidth, panelHeight)
	svg.WriteString(`<title>Goodput and round trip against message size</title><rect width="100%" height="100%" fill="#fff"/>` + "\n")
	for i, p := range []panel{{kind: goodput, title: "Goodput in Gbit/s (roce: WRITE)"}, {kind: roundTrip, title: "Median round trip in µs (roce: SEND)"}} {
		if err := p.load(got); err != nil {
			return fmt.Errorf("no chart: %w", err)
		}
		fmt.Fprintf(&svg, `<g transform="translate(%d)">`+"\n", i*panelWidth)
		p.drawAxes(&svg)
		p.drawLines(&svg)
		svg.WriteString("</g>\n")
	}
	svg.WriteString("</svg>\n")
	return os.WriteFile(path, []byte(svg.String()), 0o644)
}

// A panel is one plot, with both axes logarithmic.
type panel struct {
	kind, title string
	points      [][]float64 // by line, then by size
	low, high   float64     // the powers of ten at the bottom and the top
}

func (p *panel) load(got results) error {
	p.points = make([][]float64, len(lines))
	for i, line := range lines {
		for _, size := range sweepSizes {
			r, err := got.read(valueOf(sweepName(line.transport, p.kind, size)))
			if err != nil {
				return err
			}
			p.points[i] = append(p.points[i], r.value)
		}
	}
	all := slices.Concat(p.points...)
	p.low, p.high = math.Floor(math.Log10(slices.Min(all))), math.Floor(math.Log10(slices.Max(all)))+1
	return nil
}

func (p *panel) x(index int) int { return plotLeft + index*(plotRight-plotLeft)/(len(sweepSizes)-1) }

func (p *panel) y(figure float64) float64 {
	return plotBottom - (math.Log10(figure)-p.low)/(p.high-p.low)*(plotBottom-plotTop)
}

func (p *panel) drawAxes(svg *strings.Builder) {
	fmt.Fprintf(svg, `<text x="%d" y="22" font-size="14" font-weight="bold">%s</text>`+"\n", plotLeft, p.title)
	for power := p.low; power <= p.high; power++ {
		tick := math.Pow(10, power)
		fmt.Fprintf(svg, `<path d="M%d %.1fH%d" stroke="#ddd"/><text x="%d" y="%.1f" text-anchor="end">%g</text>`+"\n",
			plotLeft, p.y(tick), plotRight, plotLeft-8, p.y(tick)+4, tick)
	}
	for i, size := range sweepSizes {
		fmt.Fprintf(svg, `<text x="%d" y="%d" text-anchor="middle">%s</text>`+"\n", p.x(i), plotBottom+18, sizeLabel(size))
	}
	fmt.Fprintf(svg, `<text x="%d" y="%d" text-anchor="middle">Message size</text>`+"\n", (plotLeft+plotRight)/2, plotBottom+38)
}

func (p *panel) drawLines(svg *strings.Builder) {
	const legendStep, legendY = 90, plotTop - 18
	for i, line := range lines {
		legendX := plotLeft + i*legendStep
		path := fmt.Sprintf("M%d %dh26M", legendX, legendY)
		for j, figure := range p.points[i] {
			path += fmt.Sprintf(" %d %.1f", p.x(j), p.y(figure))
			fmt.Fprintf(svg, `<circle cx="%d" cy="%.1f" r="3" fill="%s"><title>%s</title></circle>`+"\n", p.x(j), p.y(figure), line.colour, number(figure))
		}
		fmt.Fprintf(svg, `<path d="%s" fill="none" stroke="%s" stroke-width="2" stroke-dasharray="%s"/>`+"\n", path, line.colour, line.dashes)
		fmt.Fprintf(svg, `<text x="%d" y="%d">%s</text>`+"\n", legendX+32, legendY+4, line.label)
	}
}

func sizeLabel(size int) string {
	switch {
	case size >= mib:
		return fmt.Sprint(size/mib, " MiB")
	case size >= kib:
		return fmt.Sprint(size/kib, " KiB")
	}
	return fmt.Sprint(size, " B")
}
